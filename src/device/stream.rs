//! Sharing a CUDA device with a host that uses CUDA itself.

use std::any::Any;
use std::fmt;

use super::Device;
use crate::Result;
use crate::backend::cuda::{CudaEvent, CudaQueue};
use crate::driver::cuda::api::{CUcontext, CUstream};

/// The stream on which a CUDA device's ops run, from [`Device::cuda_stream`].
///
/// ```no_run
/// use dlkern::{DType, Device, Tensor};
///
/// let device = Device::named("cuda")?;
/// let stream = device.cuda_stream().expect("a CUDA device");
/// let a = Tensor::zeros(&device, DType::BF16, &[4096, 4096])?;
/// let start = stream.record()?;
/// a.matmul(&a)?;
/// println!("{:?} on the device", stream.record()?.since(&start)?);
/// # Ok::<(), dlkern::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct CudaStream<'a> {
    device: &'a Device,
    queue: &'static CudaQueue,
}

impl Device {
    /// This device's stream, if it is a CUDA device.
    pub fn cuda_stream(&self) -> Option<CudaStream<'_>> {
        let queue: &'static dyn Any = self.gpu_queue()?;
        Some(CudaStream {
            device: self,
            queue: queue.downcast_ref()?,
        })
    }
}

impl CudaStream<'_> {
    /// The device's primary context, which is also the CUDA runtime's.
    pub fn context(&self) -> CUcontext {
        self.queue.native().0
    }

    /// The driver's handle, which is a `cudaStream_t` too. It lives as long as the process, and
    /// does not synchronise with the default stream.
    pub fn raw(&self) -> CUstream {
        self.queue.native().1
    }

    /// Marks the point after all work that is queued so far.
    pub fn record(&self) -> Result<CudaEvent> {
        self.device.refuse_in_capture("recording an event")?;
        self.queue.record()
    }
}

impl fmt::Debug for CudaStream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaStream({})", self.device)
    }
}
