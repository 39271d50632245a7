//! What discovery reports through `log`.

use std::sync::Mutex;

use dlkern::driver::{Api, gpus_of};
use log::{Level, LevelFilter};

use crate::support::{DRIVER, assert_says, driver_bytes, folder, with_driver, with_folders};

struct Recorder(Mutex<Vec<(Level, String)>>);

impl log::Log for Recorder {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("dlkern::driver")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            let line = (record.level(), record.args().to_string());
            self.0.lock().unwrap().push(line);
        }
    }

    fn flush(&self) {}
}

/// What `work` logs at `level` or above, as one line.
fn logged<T>(level: Level, work: impl FnOnce() -> T) -> String {
    static RECORDER: Recorder = Recorder(Mutex::new(Vec::new()));
    // Only the first call of a process sets it.
    let _ = log::set_logger(&RECORDER);
    log::set_max_level(LevelFilter::Trace);
    work();
    let lines = std::mem::take(&mut *RECORDER.0.lock().unwrap());
    let lines = lines.into_iter().filter(|line| line.0 <= level);
    lines.map(|line| line.1).collect::<Vec<_>>().join(" | ")
}

#[test]
fn each_place_that_is_tried_is_logged_once_with_its_outcome() {
    with_folders(
        |folders, _| {
            folders.add(&driver_bytes()[..8192], "");
            folders.add(&driver_bytes(), "");
        },
        || {
            let [cut, whole] = [0, 1].map(|index| folder(index).join(DRIVER));
            assert_says(
                logged(Level::Debug, || Api::Cuda.probe()),
                &[
                    &format!("{}: ", cut.display()),
                    "truncated",
                    &format!("{}: loaded", whole.display()),
                ],
            );
            assert_eq!(logged(Level::Trace, || Api::Cuda.probe()), "");
        },
    );
}

#[test]
fn a_driver_that_works_is_logged_with_its_version_and_devices() {
    with_driver("pose=1 version=12040", || {
        let file = folder(0).join(DRIVER);
        assert_says(
            logged(Level::Info, || gpus_of(Api::Cuda).unwrap()),
            &[file.to_str().unwrap(), "CUDA 12.4", "dlkern test driver"],
        );
    });
}

#[test]
fn the_lack_of_a_gpu_is_logged_with_its_reason() {
    with_driver("devices=0", || {
        for api in Api::ALL {
            let said = logged(Level::Info, || api.probe());
            assert_says(said, &[&api.probe().unwrap_err().to_string()]);
        }
    });
}
