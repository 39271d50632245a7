//! Choosing a device without risking this process: each driver is first started in a child.

use dlkern::driver::{self, Api, Reason};
use dlkern::{CpuOptions, Device, DeviceId};
use serde::{Deserialize, Serialize};

use crate::{Result, probe};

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

fn api_of(device: &str) -> Option<Api> {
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

/// What came of probing one API.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Backend {
    pub name: String,
    /// Whether it has a device that really is a GPU.
    pub available: bool,
    pub reason: Option<String>,
    pub message: String,
    pub tried: Vec<Attempt>,
    pub devices: Vec<Listed>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    pub path: String,
    pub outcome: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Listed {
    pub device: String,
    pub name: String,
    pub is_gpu: bool,
    pub memory_bytes: u64,
}

impl Backend {
    pub fn probe(api: Api) -> Result<Self> {
        match probe::in_child(1, ["probe", api.name()]) {
            Ok(backend) => Ok(backend),
            Err(failure @ probe::Failure::NotStarted(_)) => {
                Err(format!("the process that probes {api} {failure}").into())
            }
            Err(failure) => Ok(Self {
                name: api.name().into(),
                reason: Some(Reason::DriverCrashed.as_str().into()),
                message: format!("the process that started the driver {failure}"),
                ..Self::default()
            }),
        }
    }

    fn crashed(&self) -> bool {
        self.reason.as_deref() == Some(Reason::DriverCrashed.as_str())
    }

    fn probe_here(api: Api) -> Self {
        let found = api.probe().ok();
        let (reason, message, tried) = match driver::gpus_of(api) {
            Err(why) => (Some(why.reason.as_str().into()), why.message, why.tried),
            Ok(_) => found.map_or_else(Default::default, |found| {
                (
                    None,
                    format!("{}, from {}", found.version, found.path.display()),
                    found.tried.clone(),
                )
            }),
        };
        let tried = tried.into_iter().map(|attempt| Attempt {
            path: attempt.path.display().to_string(),
            outcome: attempt.outcome,
        });
        let devices = found
            .iter()
            .flat_map(|found| &found.devices)
            .map(|info| Listed {
                device: format!("{api}:{}", info.index),
                name: info.name.clone(),
                is_gpu: info.is_gpu,
                memory_bytes: info.memory_bytes,
            });
        Self {
            name: api.name().into(),
            available: reason.is_none(),
            reason,
            message,
            tried: tried.collect(),
            devices: devices.collect(),
        }
    }
}

#[derive(clap::Args)]
pub struct ProbeArguments {
    #[arg(value_parser = |name: &str| api_of(name).ok_or("it must be cuda or opencl"))]
    api: Api,
}

/// The child's side of [`Backend::probe`].
pub fn answer(arguments: &ProbeArguments) -> Result<()> {
    Ok(probe::answer(1, || Backend::probe_here(arguments.api))?)
}
