//! ELF, read as the system's loader reads it: by program headers and hash tables.

use std::ops::Range;

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::dynamic::*;
use goblin::elf::header::*;
use goblin::elf::program_header::{PT_DYNAMIC, PT_INTERP, PT_LOAD, PT_NOTE};
use goblin::elf::section_header::{SHN_ABS, SHN_UNDEF};
use goblin::elf::sym::{STB_LOCAL, STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, STT_TLS};
use goblin::elf::{ProgramHeader, SectionHeader, Sym};
use goblin::elf64::gnu_hash;
use goblin::elf64::header::{Header, SIZEOF_EHDR};
use goblin::elf64::program_header::SIZEOF_PHDR;
use goblin::elf64::section_header::SIZEOF_SHDR;
use goblin::elf64::sym::SIZEOF_SYM;

use super::bytes::{self, Segment, element, quad, span, word};
use super::{Definition, Summary};
use crate::loader::FileProblem::{self, Damaged, NotALibrary};
use crate::platform::Image;

const CTX: Ctx = Ctx {
    container: Container::Big,
    le: Endian::Little,
};

/// Packed relative relocations, which goblin has no name for.
const DT_RELR: u64 = 36;

/// Pairs of dynamic entries where glibc, seeing the first, reads the second without a check.
const COMPANIONS: &[(u64, u64)] = &[
    (DT_RELA, DT_RELASZ),
    (DT_RELA, DT_RELAENT),
    (DT_PLTREL, DT_JMPREL),
    (DT_JMPREL, DT_PLTRELSZ),
    (DT_PLTRELSZ, DT_JMPREL),
    (DT_INIT_ARRAY, DT_INIT_ARRAYSZ),
    (DT_FINI_ARRAY, DT_FINI_ARRAYSZ),
    (DT_VERNEED, DT_VERSYM),
];

enum Hash {
    Gnu(Range<usize>),
    SystemV(Range<usize>),
}

/// Where the tables lie. Every range is within the file.
pub(super) struct Layout {
    pub segments: Vec<Segment>,
    pub rpath: Option<String>,
    pub runpath: Option<String>,
    header: Header,
    program_headers: Range<usize>,
    code: Vec<Range<u64>>,
    symbols: Range<usize>,
    strings: Range<usize>,
    versions: Range<usize>,
    hash: Hash,
}

pub(super) fn has_magic(bytes: &[u8]) -> bool {
    bytes::starts_like(bytes, *ELFMAG)
}

fn architecture(machine: u16) -> String {
    match machine {
        EM_X86_64 => "x86-64".into(),
        EM_AARCH64 => "arm64".into(),
        EM_386 => "x86".into(),
        other => machine_to_str(other).to_lowercase(),
    }
}

fn parse_header(bytes: &[u8]) -> Result<Header, FileProblem> {
    let raw = &bytes[span(bytes, 0, SIZEOF_EHDR as u64)?];
    let foreign = |kind: &str, machine| FileProblem::WrongArchitecture {
        found: format!("{kind} {}", architecture(machine)),
    };
    let machine = [raw[18], raw[19]];
    match (raw[EI_CLASS], raw[EI_DATA]) {
        (ELFCLASS64, ELFDATA2LSB) => Header::parse(raw).map_err(|_| Damaged("bad ELF header")),
        (ELFCLASS32, ELFDATA2LSB) => Err(foreign("32-bit", u16::from_le_bytes(machine))),
        (_, ELFDATA2MSB) => Err(foreign("big-endian", u16::from_be_bytes(machine))),
        _ => Err(Damaged("bad ELF header")),
    }
}

fn program_headers(table: &[u8]) -> Vec<ProgramHeader> {
    ProgramHeader::parse(table, 0, table.len() / SIZEOF_PHDR, CTX).unwrap_or_default()
}

fn code_ranges(headers: &[ProgramHeader]) -> Vec<Range<u64>> {
    let code = headers
        .iter()
        .filter(|h| h.p_type == PT_LOAD && h.is_executable());
    code.map(|h| h.p_vaddr..h.p_vaddr.saturating_add(h.p_filesz))
        .collect()
}

pub(super) fn is_code(table: &[u8], offset: u64) -> bool {
    code_ranges(&program_headers(table))
        .iter()
        .any(|range| range.contains(&offset))
}

fn section_table(bytes: &[u8], header: &Header) -> Result<Range<usize>, FileProblem> {
    let count = if header.e_shoff == 0 {
        0
    } else {
        u64::from(header.e_shnum)
    };
    span(bytes, header.e_shoff, count * SIZEOF_SHDR as u64)
}

fn executable(headers: &[ProgramHeader]) -> FileProblem {
    match headers.iter().any(|h| h.p_type == PT_INTERP) {
        true => NotALibrary("an executable"),
        false => NotALibrary("a static executable"),
    }
}

pub(super) fn parse(bytes: &[u8]) -> Result<(Summary, Layout), FileProblem> {
    let header = parse_header(bytes)?;
    // Linkers put the section headers last, so these give the file's true length.
    let sections = &bytes[section_table(bytes, &header)?];
    let table = span(
        bytes,
        header.e_phoff,
        u64::from(header.e_phnum) * SIZEOF_PHDR as u64,
    )?;
    let headers = program_headers(&bytes[table.clone()]);
    match header.e_type {
        ET_DYN => {}
        ET_EXEC => return Err(executable(&headers)),
        ET_REL => return Err(NotALibrary("an object file; link it with -shared")),
        ET_CORE => return Err(NotALibrary("a core dump")),
        _ => return Err(Damaged("bad ELF header")),
    }
    // A segment of zeros alone has no bytes in the file, and its offset may lie past the end.
    let loads = headers
        .iter()
        .filter(|h| h.p_type == PT_LOAD && h.p_filesz > 0);
    let end = loads
        .clone()
        .map(|h| h.p_offset.saturating_add(h.p_filesz))
        .max();
    span(bytes, 0, end.unwrap_or(0))?;
    let segments: Vec<Segment> = loads
        .map(|h| Segment {
            address: h.p_vaddr,
            file: h.file_range(),
        })
        .collect();
    if sections.len() > SIZEOF_SHDR && sections.ends_with(&[0; SIZEOF_SHDR]) {
        return Err(Damaged("its end is filled with zeros"));
    }

    let dynamic = headers.iter().find(|h| h.p_type == PT_DYNAMIC);
    let dynamic = dynamic.and_then(|h| bytes::locate(&segments, h.p_vaddr));
    let dynamic = &bytes[dynamic.ok_or(Damaged("it has no dynamic section"))?];
    let entries = dynamic
        .chunks_exact(16)
        .map_while(|entry| Some((quad(entry, 0)?, quad(entry, 1)?)));
    let entries: Vec<(u64, u64)> = entries.take_while(|&(tag, _)| tag != DT_NULL).collect();
    let value = |tag| {
        entries
            .iter()
            .find(|entry| entry.0 == tag)
            .map(|entry| entry.1)
    };
    let has = |tag| value(tag).is_some();
    if value(DT_FLAGS_1).is_some_and(|flags| flags & DF_1_PIE != 0) {
        return Err(executable(&headers));
    }
    if COMPANIONS
        .iter()
        .any(|&(first, second)| has(first) && !has(second))
        || (has(DT_INIT_ARRAY) && ![DT_RELA, DT_REL, DT_RELR].into_iter().any(has))
    {
        return Err(Damaged("its dynamic section is incomplete"));
    }

    let table_at = |tag| bytes::locate(&segments, value(tag).filter(|&address| address != 0)?);
    let hash = table_at(DT_GNU_HASH)
        .map(Hash::Gnu)
        .or(table_at(DT_HASH).map(Hash::SystemV));
    let (Some(symbols), Some(strings), Some(hash)) =
        (table_at(DT_SYMTAB), table_at(DT_STRTAB), hash)
    else {
        return Err(Damaged("its dynamic section or symbol tables are gone"));
    };
    let (Hash::Gnu(buckets) | Hash::SystemV(buckets)) = &hash;
    if word(&bytes[buckets.clone()], 0).is_none_or(|count| count == 0) {
        return Err(Damaged("its hash table is gone"));
    }

    let text = |offset| bytes::text(&bytes[strings.clone()], offset);
    let needed = entries
        .iter()
        .filter(|entry| entry.0 == DT_NEEDED)
        .take(bytes::MAX_DEPENDENCIES);
    let summary = Summary {
        architecture: architecture(header.e_machine),
        slices: Vec::new(),
        soname: value(DT_SONAME).map(text).transpose()?,
        dependencies: needed
            .map(|entry| text(entry.1))
            .collect::<Result<_, _>>()?,
    };
    if summary.dependencies.iter().any(String::is_empty) {
        return Err(Damaged("its string table is gone"));
    }
    let layout = Layout {
        rpath: value(DT_RPATH).map(text).transpose()?,
        runpath: value(DT_RUNPATH).map(text).transpose()?,
        versions: table_at(DT_VERSYM).unwrap_or_default(),
        code: code_ranges(&headers),
        program_headers: table,
        segments,
        header,
        symbols,
        strings,
        hash,
    };
    Ok((summary, layout))
}

impl Layout {
    pub(super) fn definition(&self, bytes: &[u8], name: &str) -> Option<Definition> {
        let symbol = match &self.hash {
            Hash::Gnu(table) => self.find_gnu(bytes, &bytes[table.clone()], name),
            Hash::SystemV(table) => self.find_system_v(bytes, &bytes[table.clone()], name),
        }?;
        let address = symbol.st_value;
        let in_code = self.code.iter().any(|range| range.contains(&address));
        Some(match symbol.st_type() {
            STT_TLS => Definition::THREAD_LOCAL,
            _ if address == 0 => Definition::NULL,
            _ if symbol.st_shndx == SHN_ABS as usize => Definition::ABSOLUTE,
            STT_FUNC if in_code => Definition::Function(address),
            STT_GNU_IFUNC if in_code => Definition::Indirect,
            STT_FUNC | STT_GNU_IFUNC => Definition::other("outside the library's code", None),
            STT_NOTYPE => Definition::other("a label with no type; mark it with `.type`", None),
            _ => Definition::other("data", Some(address)),
        })
    }

    /// Symbol `index`, if it is the definition of `name` that `dlsym` would take.
    #[inline]
    fn matching(&self, bytes: &[u8], index: usize, name: &str) -> Option<Sym> {
        // Read by hand: goblin's general reader would cost a third of a `dlsym`.
        let entry: [u8; SIZEOF_SYM] = element(&bytes[self.symbols.clone()], index)?;
        let symbol = Sym {
            st_name: word(&entry, 0)? as usize,
            st_info: entry[4],
            st_other: entry[5],
            st_shndx: u16::from_le_bytes([entry[6], entry[7]]).into(),
            st_value: quad(&entry, 1)?,
            st_size: quad(&entry, 2)?,
        };
        // The top bit marks an older version of the symbol, kept for programs linked against it.
        let version = element(&bytes[self.versions.clone()], index).map_or(0, u16::from_le_bytes);
        let exported = symbol.st_shndx != SHN_UNDEF as usize
            && symbol.st_bind() != STB_LOCAL
            && version & 0x8000 == 0;
        let strings = &bytes[self.strings.clone()];
        (exported && bytes::is_name(strings, symbol.st_name, name.as_bytes())).then_some(symbol)
    }

    /// The table is four words, a Bloom filter, the buckets, and a hash for each symbol, whose
    /// low bit ends a chain.
    fn find_gnu(&self, bytes: &[u8], table: &[u8], name: &str) -> Option<Sym> {
        let hash = gnu_hash::hash(name);
        let (bucket_count, first) = (word(table, 0)?, word(table, 1)? as usize);
        let buckets = 4 + 2 * word(table, 2)? as usize;
        let chains = buckets + bucket_count as usize;
        let start = word(table, buckets + hash.checked_rem(bucket_count)? as usize)?;
        let mut index = (start != 0).then_some(start as usize)?;
        loop {
            let link = word(table, chains + index.checked_sub(first)?)?;
            if link | 1 == hash | 1
                && let Some(symbol) = self.matching(bytes, index, name)
            {
                return Some(symbol);
            }
            index = (link & 1 == 0).then_some(index + 1)?;
        }
    }

    /// The table is two counts, the buckets, and for each symbol the next of its chain.
    fn find_system_v(&self, bytes: &[u8], table: &[u8], name: &str) -> Option<Sym> {
        let hash = name.bytes().fold(0u32, |hash, byte| {
            let hash = (hash << 4).wrapping_add(byte.into());
            (hash ^ ((hash >> 24) & 0xf0)) & 0x0fff_ffff
        });
        let bucket_count = word(table, 0)?;
        let start = word(table, 2 + hash.checked_rem(bucket_count)? as usize);
        let next = |&index: &u32| word(table, 2 + bucket_count as usize + index as usize);
        std::iter::successors(start, next)
            .take(table.len() / 4) // a damaged chain may be a loop
            .take_while(|&index| index != 0)
            .find_map(|index| self.matching(bytes, index as usize, name))
    }

    pub(super) fn has_section(&self, bytes: &[u8], name: &[u8]) -> bool {
        let Ok(table) = section_table(bytes, &self.header) else {
            return false;
        };
        let count = table.len() / SIZEOF_SHDR;
        let sections = SectionHeader::parse(bytes, table.start, count, CTX).unwrap_or_default();
        let names = sections.get(usize::from(self.header.e_shstrndx));
        let names = names.and_then(|names| bytes.get(names.sh_offset as usize..));
        names.is_some_and(|names| {
            sections
                .iter()
                .any(|s| bytes::is_name(names, s.sh_name, name))
        })
    }

    /// Compares the program headers, then the notes, which hold the linker's build ID.
    pub(super) fn is_source_of(&self, bytes: &[u8], image: &Image) -> bool {
        if bytes[self.program_headers.clone()] != *image.headers {
            return false;
        }
        let headers = program_headers(&image.headers);
        headers.iter().filter(|h| h.p_type == PT_NOTE).all(|note| {
            let stated = bytes::locate(&self.segments, note.p_vaddr);
            stated
                .and_then(|range| bytes[range].get(..note.p_filesz as usize))
                .is_none_or(|stated| {
                    let start = image.base.wrapping_add(note.p_vaddr as usize) as *const u8;
                    // SAFETY: the image has these very program headers, by which the note lies in a
                    // loaded segment, and our handle keeps it loaded.
                    stated == unsafe { std::slice::from_raw_parts(start, stated.len()) }
                })
        })
    }
}
