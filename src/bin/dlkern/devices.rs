//! Choosing a device without risking this process: each driver is first started in a child.

use dlkern::driver::{Api, Reason};
use dlkern::{CpuOptions, Device, DeviceId};

use crate::Result;
use crate::backend::Backend;

/// The options of every command that runs ops.
#[derive(clap::Args)]
pub struct Choice {
    /// Where to run: auto, cpu, cuda[:N] or opencl[:N]
    #[arg(long, value_name = "D", default_value = "auto", value_parser = device_name)]
    device: String,
    /// CPU threads [default: DLKERN_THREADS, or all that this process may use]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
}

impl Choice {
    pub fn open(&self) -> Result<Device> {
        let name = resolve(&self.device, Backend::probe)?;
        let device = Device::named(&name)?;
        Ok(
            match self.threads.filter(|_| device.id() == DeviceId::Cpu) {
                Some(count) => Device::cpu_with(CpuOptions::default().threads(count.into()))?,
                None => device,
            },
        )
    }
}

pub fn api_of(device: &str) -> Option<Api> {
    let (name, index) = device.split_once(':').unwrap_or((device, "0"));
    Api::ALL
        .into_iter()
        .find(|api| api.name() == name && index.parse::<usize>().is_ok())
}

fn device_name(text: &str) -> std::result::Result<String, &'static str> {
    let known = ["auto", "cpu"].contains(&text) || api_of(text).is_some();
    known
        .then(|| text.into())
        .ok_or("it must be auto, cpu, cuda[:N] or opencl[:N]")
}

/// The name of the device that `name` stands for, which can be opened without meeting a driver
/// that crashes. `backend` is asked about no more APIs than that needs.
pub fn resolve(name: &str, mut backend: impl FnMut(Api) -> Result<Backend>) -> Result<String> {
    let variable = std::env::var_os("DLKERN_DEVICE").unwrap_or_default();
    let name = match variable.to_string_lossy().trim().to_lowercase() {
        text if name != "auto" || text.is_empty() => name.into(),
        text => device_name(&text)
            .map_err(|problem| format!("DLKERN_DEVICE is `{text}`, but {problem}"))?,
    };
    if let Some(api) = api_of(&name) {
        let backend = backend(api)?;
        if backend.crashed() {
            return Err(format!(
                "{api} is unavailable ({}): {}",
                Reason::DriverCrashed,
                backend.message
            )
            .into());
        }
    } else if name == "auto" {
        let mut crashed = false;
        for api in Api::ALL {
            let backend = backend(api)?;
            if backend.available {
                return Ok(if crashed { api.name().into() } else { name });
            }
            crashed |= backend.crashed();
        }
        return Ok("cpu".into());
    }
    Ok(name)
}
