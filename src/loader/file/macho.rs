//! Mach-O and fat files, read by their load commands and export trie.

use std::ops::Range;

use goblin::container::Endian;
use goblin::mach::constants::cputype::*;
use goblin::mach::constants::{S_ATTR_PURE_INSTRUCTIONS, S_ATTR_SOME_INSTRUCTIONS};
use goblin::mach::exports::*;
use goblin::mach::fat::{FAT_MAGIC, SIZEOF_FAT_HEADER};
use goblin::mach::header::*;
use goblin::mach::load_command::{
    CommandVariant, LoadCommand, SIZEOF_SECTION_64, SIZEOF_SEGMENT_COMMAND_64, SegmentCommand64,
};

use super::bytes::{self, Segment, element, quad, span, word};
use super::{Definition, HOST_ARCHITECTURE, Summary};
use crate::loader::FileProblem::{self, Damaged, NotALibrary};
use crate::platform::Image;

/// Of a fat file with 64-bit offsets, which goblin does not read.
const FAT_MAGIC_64: u32 = 0xcafe_babf;

/// Java's class files share the fat magic; their version, read as a count, is at least this.
const JAVA_VERSIONS: u32 = 45;

/// Where the tables lie. Every range is within the file.
pub(super) struct Layout {
    pub segments: Vec<Segment>,
    code: Vec<Range<u64>>,
    trie: Range<usize>,
    uuid: Option<[u8; 16]>,
}

/// What the load commands say. They read the same in a file and in memory.
#[derive(Default)]
struct Commands {
    summary: Summary,
    segments: Vec<SegmentCommand64>,
    /// The address of the header, from which exports and `code` count.
    base: u64,
    code: Vec<Range<u64>>,
    trie: (u32, u32),
    signature: Option<u32>,
    uuid: Option<[u8; 16]>,
}

pub(super) fn has_magic(bytes: &[u8]) -> bool {
    [
        MH_MAGIC_64.to_le_bytes(),
        MH_MAGIC.to_le_bytes(),
        FAT_MAGIC.to_be_bytes(),
        FAT_MAGIC_64.to_be_bytes(),
    ]
    .into_iter()
    .any(|magic| bytes::starts_like(bytes, magic))
}

fn architecture(cpu: u32, subtype: u32) -> String {
    match (cpu, subtype & !CPU_SUBTYPE_MASK) {
        (CPU_TYPE_ARM64, CPU_SUBTYPE_ARM64_E) => "arm64e".into(),
        (CPU_TYPE_ARM64, _) => "arm64".into(),
        (CPU_TYPE_X86_64, _) => "x86-64".into(),
        (CPU_TYPE_X86, _) => "32-bit x86".into(),
        (_, subtype) => get_arch_name_from_types(cpu, subtype)
            .unwrap_or("an unknown processor")
            .into(),
    }
}

/// The slice to read, and the architectures of all.
fn choose_slice(bytes: &[u8]) -> Result<(Range<usize>, Vec<String>), FileProblem> {
    span(bytes, 0, SIZEOF_FAT_HEADER as u64)?;
    // An entry is the processor's type and subtype, then an offset and a length of this width.
    let (entry_len, width) = match element(bytes, 0).map(u32::from_be_bytes) {
        Some(FAT_MAGIC) => (20, 4),
        Some(FAT_MAGIC_64) => (32, 8),
        _ => return Ok((0..bytes.len(), Vec::new())),
    };
    let count = element(bytes, 1).map_or(0, u32::from_be_bytes);
    if count >= JAVA_VERSIONS {
        return Err(NotALibrary("a Java class"));
    }
    let table = span(
        bytes,
        SIZEOF_FAT_HEADER as u64,
        u64::from(count) * entry_len as u64,
    )?;
    let (mut slices, mut names, mut end) = (Vec::new(), Vec::new(), 0);
    for entry in bytes[table].chunks_exact(entry_len) {
        let [cpu, subtype, offset, len] =
            [(0, 4), (4, 4), (8, width), (8 + width, width)].map(|(at, len)| {
                entry[at..][..len]
                    .iter()
                    .fold(0, |n, &byte| n << 8 | u64::from(byte))
            });
        names.push(architecture(cpu as u32, subtype as u32));
        slices.push((offset, len, cpu as u32 & CPU_ARCH_ABI64 != 0));
        end = offset.saturating_add(len).max(end);
    }
    span(bytes, 0, end)?;
    let ours = names.iter().position(|name| name == HOST_ARCHITECTURE);
    let chosen = ours.or(slices.iter().position(|&(_, _, is_64)| is_64));
    let &(offset, len, _) = slices
        .get(chosen.unwrap_or(0))
        .ok_or(Damaged("it is a fat file with no slice"))?;
    Ok((span(bytes, offset, len)?, names))
}

impl Commands {
    fn parse(image: &[u8]) -> Result<Self, FileProblem> {
        let header = &image[span(image, 0, SIZEOF_HEADER_64 as u64)?];
        let [magic, cpu, subtype, kind, count, len] =
            std::array::from_fn(|index| word(header, index).unwrap_or(0));
        let mut found = Self::default();
        found.summary.architecture = architecture(cpu, subtype);
        match (magic, kind) {
            (MH_MAGIC_64, MH_DYLIB | MH_BUNDLE | MH_EXECUTE) => {}
            (MH_MAGIC_64, MH_OBJECT) => {
                return Err(NotALibrary("an object file; link it with -shared"));
            }
            (MH_MAGIC_64, MH_DSYM) => return Err(NotALibrary("its debug symbols")),
            (MH_MAGIC, _) => {
                return Err(FileProblem::WrongArchitecture {
                    found: found.summary.architecture,
                });
            }
            _ => return Err(Damaged("bad Mach-O header")),
        }
        let mut rest = &image[span(image, SIZEOF_HEADER_64 as u64, len.into())?];
        for _ in 0..count {
            let len = word(rest, 1).filter(|&len| len >= 8);
            let split = len.and_then(|len| rest.split_at_checked(len as usize));
            let (command, after) = split.ok_or(Damaged("its load commands are gone"))?;
            found.add(command)?;
            rest = after;
        }
        for range in &mut found.code {
            *range = range.start.wrapping_sub(found.base)..range.end.wrapping_sub(found.base);
        }
        Ok(found)
    }

    fn add(&mut self, raw: &[u8]) -> Result<(), FileProblem> {
        use CommandVariant::*;
        let parsed = LoadCommand::parse(raw, &mut 0, Endian::Little);
        match parsed
            .map_err(|_| Damaged("a load command is malformed"))?
            .command
        {
            Segment64(segment) => {
                if segment.segname.starts_with(b"__TEXT\0") {
                    self.base = segment.vmaddr;
                }
                let sections = raw.get(SIZEOF_SEGMENT_COMMAND_64..).unwrap_or_default();
                let sections = sections
                    .chunks_exact(SIZEOF_SECTION_64)
                    .take(segment.nsects as usize);
                self.code.extend(sections.filter_map(code_section));
                self.segments.push(segment);
            }
            IdDylib(id) => self.summary.soname = Some(bytes::text(raw, id.dylib.name.into())?),
            LoadDylib(needed)
            | LoadWeakDylib(needed)
            | ReexportDylib(needed)
            | LoadUpwardDylib(needed)
            | LazyLoadDylib(needed) => {
                self.summary
                    .dependencies
                    .push(bytes::text(raw, needed.dylib.name.into())?);
            }
            DyldInfo(info) | DyldInfoOnly(info) => self.trie = (info.export_off, info.export_size),
            DyldExportsTrie(trie) => self.trie = (trie.dataoff, trie.datasize),
            CodeSignature(signature) => self.signature = Some(signature.dataoff),
            Uuid(command) => self.uuid = Some(command.uuid),
            _ => {}
        }
        Ok(())
    }
}

/// The addresses of a `section_64`, if it holds instructions.
fn code_section(section: &[u8]) -> Option<Range<u64>> {
    let (address, len, flags) = (quad(section, 4)?, quad(section, 5)?, word(section, 16)?);
    let is_code = flags & (S_ATTR_PURE_INSTRUCTIONS | S_ATTR_SOME_INSTRUCTIONS) != 0;
    is_code.then_some(address..address.saturating_add(len))
}

pub(super) fn is_code(headers: &[u8], offset: u64) -> bool {
    Commands::parse(headers).is_ok_and(|found| found.code.iter().any(|code| code.contains(&offset)))
}

pub(super) fn parse(bytes: &[u8]) -> Result<(Summary, Layout), FileProblem> {
    let (slice, slices) = choose_slice(bytes)?;
    let image = &bytes[slice.clone()];
    let found = Commands::parse(image)?;
    if word(image, 3) == Some(MH_EXECUTE) {
        return Err(NotALibrary("an executable"));
    }
    let end = found
        .segments
        .iter()
        .map(|s| s.fileoff.saturating_add(s.filesize))
        .max();
    span(image, 0, end.unwrap_or(0))?;
    let in_file = |offset, len| {
        span(image, offset, len).map(|range| slice.start + range.start..slice.start + range.end)
    };
    let segments = found.segments.iter().map(|segment| {
        let address = segment.vmaddr.wrapping_sub(found.base);
        Ok(Segment {
            address,
            file: in_file(segment.fileoff, segment.filesize)?,
        })
    });
    let segments = segments.collect::<Result<_, _>>()?;
    let trie = in_file(found.trie.0.into(), found.trie.1.into())?;
    // A library that exports nothing has a trie of two zeros, padded to 8 bytes.
    let no_trie = trie.len() > 8 && bytes[trie.clone()].starts_with(&[0; 8]);
    let signature = found
        .signature
        .map(|at| span(image, at.into(), 4))
        .transpose()?;
    if no_trie || signature.is_some_and(|magic| image[magic] == [0; 4]) {
        return Err(Damaged("its end is filled with zeros"));
    }
    let layout = Layout {
        segments,
        code: found.code,
        trie,
        uuid: found.uuid,
    };
    Ok((
        Summary {
            slices,
            ..found.summary
        },
        layout,
    ))
}

/// Takes a ULEB128 number off the front of `bytes`.
fn number(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

/// The export record of `name`. A node is its record's length, the record, a count of edges,
/// and for each a label and the child's offset. goblin can only list the whole trie.
fn find_export<'a>(trie: &'a [u8], mut name: &[u8]) -> Option<&'a [u8]> {
    let mut node = trie;
    'nodes: loop {
        let len = number(&mut node)? as usize;
        let record = node.split_off(..len)?;
        if name.is_empty() {
            return Some(record);
        }
        for _ in 0..*node.split_off_first()? {
            let label = node.split_off(..node.iter().position(|&byte| byte == 0)?)?;
            node.split_off_first();
            let child = number(&mut node)? as usize;
            // Every step uses up some of the name, so a loop in a damaged trie ends.
            if let Some(rest) = name.strip_prefix(label).filter(|_| !label.is_empty()) {
                (name, node) = (rest, trie.get(child..)?);
                continue 'nodes;
            }
        }
        return None;
    }
}

impl Layout {
    pub(super) fn definition(&self, bytes: &[u8], name: &str) -> Option<Definition> {
        let mut record = find_export(&bytes[self.trie.clone()], format!("_{name}").as_bytes())?;
        let (flags, address) = (number(&mut record)?, number(&mut record)?);
        Some(match flags & EXPORT_SYMBOL_FLAGS_KIND_MASK {
            _ if flags & EXPORT_SYMBOL_FLAGS_REEXPORT != 0 => return None,
            EXPORT_SYMBOL_FLAGS_KIND_THREAD_LOCAL => Definition::THREAD_LOCAL,
            _ if address == 0 => Definition::NULL,
            EXPORT_SYMBOL_FLAGS_KIND_ABSOLUTE => Definition::ABSOLUTE,
            _ if flags & EXPORT_SYMBOL_FLAGS_STUB_AND_RESOLVER != 0 => Definition::Indirect,
            _ if self.code.iter().any(|code| code.contains(&address)) => {
                Definition::Function(address)
            }
            _ => Definition::other("data", Some(address)),
        })
    }

    pub(super) fn is_source_of(&self, image: &Image) -> bool {
        Commands::parse(&image.headers).is_ok_and(|loaded| loaded.uuid == self.uuid)
    }
}
