//! Where glibc and musl look for a library.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{dlinfo, image_at};
use crate::platform::unix::owned_path;
use crate::platform::{Step, folders_in};

/// The variable that lists folders for the system's own search.
pub(crate) const PATH_VARIABLE: &str = "LD_LIBRARY_PATH";

const RTLD_DI_SERINFO: c_int = 4;
const RTLD_DI_SERINFOSIZE: c_int = 5;

/// The head of `Dl_serinfo`. `count` pairs of a name and flags follow it, then the names.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct SearchInfo {
    size: usize,
    count: c_uint,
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

/// The system's search: `DT_RPATH`, `LD_LIBRARY_PATH`, `DT_RUNPATH`, the cache, the defaults.
pub(crate) fn search_order() -> Vec<Step> {
    let listed = folders_in(PATH_VARIABLE);
    if cfg!(target_env = "musl") {
        return Step::folders(&[listed, musl_folders()].concat());
    }
    let (mut folders, defaults) = split_defaults(glibc_folders("".as_ref()));
    // As a call to `dlopen` from here would, heed the library that this crate is linked into.
    let host = image_at(search_order as *const () as usize);
    if let Some(host) = host.filter(|host| !host.path.as_os_str().is_empty()) {
        let (own, _) = split_defaults(glibc_folders(&host.path));
        folders.retain(|folder| !own.contains(folder));
        folders = [own, folders].concat();
    }
    // glibc reads an empty entry, as `LD_LIBRARY_PATH=/opt/lib:` has, as the working directory.
    folders.retain(|folder| folder != Path::new(".") || listed.contains(folder));
    [
        Step::folders(&folders),
        vec![Step::Cache],
        Step::folders(&defaults),
    ]
    .concat()
}

/// glibc does not say where each folder came from; its defaults are the last.
fn split_defaults(folders: Option<Vec<PathBuf>>) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (mut folders, mut defaults) = (folders.unwrap_or_default(), Vec::new());
    while let Some(folder) = folders.pop_if(|last| is_default(last) && !defaults.contains(last)) {
        defaults.insert(0, folder);
    }
    (folders, defaults)
}

fn is_default(folder: &Path) -> bool {
    let folder = folder.to_string_lossy();
    let folder = folder.strip_prefix("/usr").unwrap_or(&folder);
    let multiarch = format!("/lib/{}-linux-gnu", std::env::consts::ARCH);
    ["/lib", "/lib64", &multiarch].contains(&folder)
}

/// The folders that glibc searches for a loaded image. The program's own path is empty.
fn glibc_folders(image: &Path) -> Option<Vec<PathBuf>> {
    let image = CString::new(image.as_os_str().as_bytes()).ok()?;
    // SAFETY: `RTLD_NOLOAD` runs no code, and `dlclose` only gives back the reference that it took.
    // The protocol is that of dlinfo(3): ask for the size, then pass a buffer of that size that
    // starts with the answer. glibc fills it with `count` entries of two words, the first of which
    // points to a C string in the buffer.
    unsafe {
        let handle = libc::dlopen(image.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return None;
        }
        let mut head = SearchInfo::default();
        let has_size = dlinfo(handle, RTLD_DI_SERINFOSIZE, (&raw mut head).cast()) == 0;
        let mut buffer = vec![head; head.size / size_of::<SearchInfo>() + 2];
        let start = buffer.as_mut_ptr();
        let filled = has_size && dlinfo(handle, RTLD_DI_SERINFO, start.cast()) == 0;
        libc::dlclose(handle);
        let name = |i| owned_path(start.add(1 + i).cast::<*const c_char>().read());
        filled.then(|| (0..head.count as usize).map(name).collect())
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

/// The builds of a library for newer processors that lie in `glibc-hwcaps` beside it, and that
/// this one can run. The best comes first.
pub(crate) fn variants(path: &Path) -> Vec<PathBuf> {
    let (folder, mut found) = (path.with_file_name("glibc-hwcaps"), Vec::new());
    if let Some(name) = path.file_name().filter(|_| folder.is_dir()) {
        for level in (2..=processor_level()).rev() {
            found.push(folder.join(format!("x86-64-v{level}")).join(name));
        }
        found.retain(|variant| variant.exists());
    }
    found
}

/// The level of the x86-64 psABI that this processor reaches. arm64 and musl have none.
fn processor_level() -> usize {
    cfg_if::cfg_if! {
        if #[cfg(all(target_arch = "x86_64", target_env = "gnu"))] {
            macro_rules! has {
                ($($feature:tt)*) => { $(is_x86_feature_detected!($feature))&&* };
            }
            let levels = [
                has!("cmpxchg16b" "popcnt" "sse3" "ssse3" "sse4.1" "sse4.2"),
                has!("avx" "avx2" "bmi1" "bmi2" "f16c" "fma" "lzcnt" "movbe"),
                has!("avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl"),
            ];
            1 + levels.iter().take_while(|&&reached| reached).count()
        } else {
            1
        }
    }
}
