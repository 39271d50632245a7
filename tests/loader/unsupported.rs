//! A static executable cannot load libraries, and says so.

use dlkern::loader::{Error, Library};

#[test]
fn loading_reports_unsupported_platform() {
    let error = unsafe { Library::open("libm.so.6") }.unwrap_err();
    assert!(matches!(error, Error::UnsupportedPlatform { .. }));
    let message = error.to_string();
    assert!(message.contains("unsupported_platform") && message.contains("static executable"));
}
