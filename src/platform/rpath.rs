//! The folders that a loaded Mach-O image names with `LC_RPATH`.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::LC_RPATH;

use super::Image;

/// The run paths of `image`, within the program at `program`. One that would depend on the
/// working directory is left out.
pub(super) fn run_paths(image: &Image, program: &Path) -> Vec<PathBuf> {
    let word = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let mut rest = image.headers.get(SIZEOF_HEADER_64..).unwrap_or_default();
    // A command starts with its kind and its length. In this one, the offset of its text follows.
    let commands = std::iter::from_fn(|| {
        let len = word(rest, 4).filter(|&len| len >= 8)?;
        rest.split_off(..len as usize)
    });
    let folder = |command: &[u8]| {
        let text = CStr::from_bytes_until_nul(command.get(word(command, 8)? as usize..)?).ok()?;
        let path = Path::new(OsStr::from_bytes(text.to_bytes()));
        let beside = |file: &Path, word| Some(file.parent()?.join(path.strip_prefix(word).ok()?));
        let expanded = beside(&image.path, "@loader_path").or(beside(program, "@executable_path"));
        Some(expanded.unwrap_or(path.into())).filter(|folder| folder.is_absolute())
    };
    commands
        .filter(|command| word(command, 0) == Some(LC_RPATH))
        .filter_map(folder)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_words_are_expanded_and_a_relative_folder_is_dropped() {
        let mut headers = vec![0; SIZEOF_HEADER_64];
        for (kind, text) in [
            (0x8000_001c, "@loader_path/../lib"),
            (0xc, "/usr/lib/libSystem.B.dylib"),
            (0x8000_001c, "lib"),
            (0x8000_001c, "@executable_path"),
            (0x8000_001c, "/opt/lib"),
        ] {
            headers.extend([kind, 48, 12].into_iter().flat_map(u32::to_le_bytes));
            headers.extend(format!("{text:\0<36}").bytes());
        }
        let image = Image {
            path: "/plugins/host.dylib".into(),
            base: 0,
            headers,
        };
        assert_eq!(
            run_paths(&image, "/app/bin/program".as_ref()),
            ["/plugins/../lib", "/app/bin", "/opt/lib"].map(Path::new)
        );
    }
}
