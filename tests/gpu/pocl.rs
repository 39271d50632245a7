//! `auto` on a machine whose OpenCL may be PoCL alone.

use std::path::Path;

use dlkern::{Device, DeviceId};

use crate::common::in_child;
use crate::support::{have_opencl, is_mapped};

#[test]
fn auto_chooses_as_a_full_probe_would_without_loading_a_lone_pocl() {
    // Cargo sets the first, and any of them could lead to another driver.
    let redirects = ["LD_LIBRARY_PATH", "DLKERN_LIBRARY_PATH", "DLKERN_DEVICE"];
    let inherited =
        std::env::vars_os().any(|(name, _)| name.to_string_lossy().starts_with("OCL_ICD_"));
    in_child(
        |child| redirects.iter().for_each(|name| _ = child.env_remove(name)),
        || {
            let chosen = Device::auto().unwrap().id();
            let loaded = is_mapped("OpenCL");
            if !have_opencl() {
                return;
            }
            assert_eq!(chosen, Device::gpu().map_or(DeviceId::Cpu, |gpu| gpu.id()));
            let vendors = std::fs::read_dir("/etc/OpenCL/vendors").map_or(0, Iterator::count);
            let lone_pocl = vendors == 1 && is_mapped("libpocl") && !Path::new("/dev/dri").exists();
            assert!(!(lone_pocl && loaded && !inherited), "`auto` loaded PoCL");
        },
    );
}
