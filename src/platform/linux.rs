//! Linux, with glibc or a dynamically linked musl.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{ptr, slice};

use goblin::elf::dynamic::{DT_NULL, DT_SONAME, DT_STRTAB};
use libc::{Elf64_Phdr, dl_phdr_info};

pub(crate) use super::ld_cache::cached_paths;
use super::unix::owned_path;
use super::{Handle, Image, Step, folders_in};

/// The variable that lists folders for the system's own search.
pub(crate) const PATH_VARIABLE: &str = "LD_LIBRARY_PATH";

// The libc crate declares these for glibc only, but musl has `dlinfo` too.
const RTLD_DI_LINKMAP: c_int = 2;
const RTLD_DI_SERINFO: c_int = 4;
const RTLD_DI_SERINFOSIZE: c_int = 5;
unsafe extern "C" {
    fn dlinfo(handle: *mut c_void, request: c_int, info: *mut c_void) -> c_int;
}

/// The start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    name: *const c_char,
}

/// The head of `Dl_serinfo`. `count` pairs of a name and flags follow it, then the names.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct SearchInfo {
    size: usize,
    count: c_uint,
}

/// The first loaded image that `wanted` accepts.
fn find_image(mut wanted: impl FnMut(&dl_phdr_info, &[Elf64_Phdr]) -> bool) -> Option<Image> {
    type Visitor<'a> = &'a mut dyn FnMut(&dl_phdr_info) -> bool;
    unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: `visitor` is the one passed below, and `info` is valid during this call.
        unsafe { (*visitor.cast::<Visitor>())(&*info).into() }
    }
    let mut found = None;
    let mut visitor: Visitor = &mut |info| {
        // SAFETY: the loader holds its lock, so the image and its program headers stay mapped.
        let headers = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        if wanted(info, headers) {
            // SAFETY: as above; program headers have no padding, and the name is a C string.
            found = Some(unsafe {
                Image {
                    path: owned_path(info.dlpi_name),
                    base: info.dlpi_addr as usize,
                    headers: slice::from_raw_parts(headers.as_ptr().cast(), size_of_val(headers))
                        .to_vec(),
                }
            });
        }
        found.is_some()
    };
    // SAFETY: `visit` expects exactly this pointer, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
    found
}

pub(crate) fn image_of(handle: Handle) -> Option<Image> {
    let mut map: *const LinkMap = ptr::null();
    // SAFETY: this request writes one pointer, to a link map that lives as long as the library.
    let map = unsafe {
        dlinfo(handle.as_ptr(), RTLD_DI_LINKMAP, (&raw mut map).cast());
        map.as_ref()?
    };
    find_image(|info, _| info.dlpi_addr as usize == map.base && info.dlpi_name == map.name)
}

/// The image that holds an address.
pub(crate) fn image_at(address: usize) -> Option<Image> {
    find_image(|info, headers| {
        let offset = (address as u64).wrapping_sub(info.dlpi_addr);
        headers
            .iter()
            .any(|h| h.p_type == libc::PT_LOAD && offset.wrapping_sub(h.p_vaddr) < h.p_memsz)
    })
}

/// The loaded image with this path, file name or soname. `RTLD_NOLOAD` would do the same, but
/// opens files on its way.
pub(crate) fn image_named(name: &OsStr) -> Option<Image> {
    find_image(|info, headers| {
        // SAFETY: `find_image` keeps the image mapped, and its name is a C string.
        let (path, soname) = unsafe { (owned_path(info.dlpi_name), soname(info, headers)) };
        path == name
            || path.file_name() == Some(name)
            || soname.is_some_and(|soname| soname.to_bytes() == name.as_bytes())
    })
}

/// # Safety
/// The image is mapped for as long as the result is used.
unsafe fn soname<'a>(info: &'a dl_phdr_info, headers: &[Elf64_Phdr]) -> Option<&'a CStr> {
    let dynamic = headers.iter().find(|h| h.p_type == libc::PT_DYNAMIC)?;
    let start = info.dlpi_addr.wrapping_add(dynamic.p_vaddr) as *const [u64; 2];
    // SAFETY: the dynamic section is part of the mapped image.
    let entries = unsafe { slice::from_raw_parts(start, dynamic.p_memsz as usize / 16) };
    let entries = entries.iter().take_while(|entry| entry[0] != DT_NULL);
    let value = |tag| Some(entries.clone().find(|entry| entry[0] == tag)?[1]);
    // glibc relocates this entry where the section is writable; musl never does.
    let strings = match value(DT_STRTAB)? {
        offset if offset < info.dlpi_addr => offset + info.dlpi_addr,
        address => address,
    };
    // SAFETY: the system's loader has read the same string.
    Some(unsafe { CStr::from_ptr((strings + value(DT_SONAME)?) as *const c_char) })
}

/// Whether a symbol table says that data lies at this address. On arm64, constants share the
/// code's segment, so the segment alone cannot tell.
pub(crate) fn is_data(address: usize) -> bool {
    cfg_if::cfg_if! {
        if #[cfg(target_env = "gnu")] {
            use goblin::elf::sym::{STT_OBJECT, st_type};
            const RTLD_DL_SYMENT: c_int = 1;
            let mut info = std::mem::MaybeUninit::uninit();
            let mut entry = ptr::null_mut();
            // SAFETY: both outputs are writable; `entry` stays null or points into a symbol table.
            let entry = unsafe {
                libc::dladdr1(address as _, info.as_mut_ptr(), &mut entry, RTLD_DL_SYMENT);
                entry.cast::<libc::Elf64_Sym>().as_ref()
            };
            entry.is_some_and(|entry| st_type(entry.st_info) == STT_OBJECT)
        } else {
            let _ = address;
            false
        }
    }
}

/// Whether the system may hold this library although no file does.
pub(crate) fn may_lack_file(_: &Path) -> bool {
    false
}

/// The word in `path` that `dlopen` would replace, and so load a file that we have not checked.
pub(crate) fn expanded_word(path: &Path) -> Option<&'static str> {
    let mut rest = path.as_os_str().as_bytes();
    while let Some(sign) = rest.iter().position(|&byte| byte == b'$') {
        rest = &rest[sign + 1..];
        let word = rest.strip_prefix(b"{").unwrap_or(rest);
        let len = word
            .iter()
            .position(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_');
        match &word[..len.unwrap_or(word.len())] {
            b"ORIGIN" => return Some("$ORIGIN"),
            b"LIB" => return Some("$LIB"),
            b"PLATFORM" => return Some("$PLATFORM"),
            _ => {}
        }
    }
    None
}

/// Whether the program is set-user-ID or the like, and must not trust its environment.
pub(super) fn is_privileged() -> bool {
    // SAFETY: `getauxval` has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The system's search: `DT_RPATH`, `LD_LIBRARY_PATH`, `DT_RUNPATH`, the cache, the defaults.
pub(crate) fn search_order() -> Vec<Step> {
    let listed = folders_in(PATH_VARIABLE);
    if cfg!(target_env = "musl") {
        return Step::folders(&[listed, musl_folders()].concat());
    }
    let mut folders = glibc_folders().unwrap_or_default();
    // glibc reads an empty entry, as `LD_LIBRARY_PATH=/opt/lib:` has, as the working directory.
    folders.retain(|folder| folder != Path::new(".") || listed.contains(folder));
    // glibc does not say where each folder came from; its defaults are the last.
    let mut defaults = folders.len();
    while defaults > 0
        && is_default(&folders[defaults - 1])
        && !folders[defaults..].contains(&folders[defaults - 1])
    {
        defaults -= 1;
    }
    let mut steps = Step::folders(&folders);
    steps.insert(defaults, Step::Cache);
    steps
}

fn is_default(folder: &Path) -> bool {
    let folder = folder.to_string_lossy();
    let folder = folder.strip_prefix("/usr").unwrap_or(&folder);
    let multiarch = format!("/lib/{}-linux-gnu", std::env::consts::ARCH);
    ["/lib", "/lib64", &multiarch].contains(&folder)
}

/// The folders that glibc searches for the program.
fn glibc_folders() -> Option<Vec<PathBuf>> {
    // SAFETY: a null path gives the program's own handle. The protocol is that of dlinfo(3): ask
    // for the size, then pass a buffer of that size that starts with the answer. glibc fills it
    // with `count` entries of two words, the first of which points to a C string in the buffer.
    unsafe {
        let program = libc::dlopen(ptr::null(), libc::RTLD_NOW);
        let mut head = SearchInfo::default();
        if program.is_null() || dlinfo(program, RTLD_DI_SERINFOSIZE, (&raw mut head).cast()) != 0 {
            return None;
        }
        let mut buffer = vec![head; head.size / size_of::<SearchInfo>() + 2];
        let start = buffer.as_mut_ptr();
        if dlinfo(program, RTLD_DI_SERINFO, start.cast()) != 0 {
            return None;
        }
        let name = |i| start.add(1 + i).cast::<*const c_char>().read();
        Some(
            (0..head.count as usize)
                .map(|i| owned_path(name(i)))
                .collect(),
        )
    }
}

fn musl_folders() -> Vec<PathBuf> {
    std::fs::read_to_string(format!("/etc/ld-musl-{}.path", std::env::consts::ARCH))
        .unwrap_or_else(|_| "/lib:/usr/local/lib:/usr/lib".into())
        .split([':', '\n'])
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from)
        .collect()
}
