//! Everything that reads a library's file before the system's loader sees it.
#![no_main]

use dlkern::loader::{LibraryFile, Signature};
use dlkern::table::{Launchers, Manifest, Table};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(file) = LibraryFile::from_bytes(bytes.to_vec()) else {
        return;
    };
    let _ = (file.check_host(), file.holds_cuda_code());
    for entry in Launchers::ENTRIES {
        assert!(file.code(entry.symbol).is_none() || file.check_function(entry.symbol).is_ok());
    }
    if let Ok(Some(manifest)) = Manifest::read(&file) {
        let _ = manifest.check(Launchers::ENTRIES);
        for (_, signature) in manifest.kernels() {
            assert_eq!(
                signature.to_string().parse::<Signature>().as_ref(),
                Ok(signature)
            );
        }
    }
});
