//! What the CUDA and OpenCL back ends share: the kernels, and all planning of their launches.

mod abi;
mod formats;
mod operands;
mod plan;
mod queue;

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use self::abi::Builtin;
use self::abi::{Typed, kernel};
pub(crate) use self::operands::Rows;
pub use self::queue::Grid;
pub(crate) use self::queue::*;
use super::{Allocation, Args, Backend, DeviceId, Handle, Kernel, Replay};
use crate::{Error, Result};

/// The layout of the buffer that every kernel gets: a fault record, zeros, then the recipes.
const ZEROS_AT: usize = 32;
const RECIPES_AT: usize = 48;
const _: () = assert!(size_of::<abi::Fault>() <= ZEROS_AT);

/// Some OpenCL devices count the threads of a launch in 32 bits, so larger ones go in pieces.
const MAX_BLOCKS: usize = 1 << 22;
const MAX_BUFFERS: usize = 7;

/// What cuBLAS asks for on Hopper, which is the most of any card.
const VENDOR_WORKSPACE_BYTES: usize = 32 << 20;

/// A GPU, through either API.
pub(crate) struct Gpu {
    pub queue: &'static dyn Queue,
    state: Allocation,
    formats: formats::Formats,
    functions: [OnceLock<Box<dyn Function>>; kernel::COUNT],
    shared: Arc<Shared>,
}

/// What a replay needs too.
struct Shared {
    /// Locked from the first to the last launch that uses it; the queue's order does the rest.
    scratch: Mutex<Arc<Scratch>>,
    /// Whether a kernel that can report a bad index has run since the last look.
    may_fault: AtomicBool,
}

/// Memory for the values that pass between the kernels of one op.
struct Scratch {
    memory: Allocation,
    len_bytes: usize,
    /// What replaced it. A graph that holds the scratch from before its capture thus holds every
    /// one that the capture used.
    successor: OnceLock<Arc<Scratch>>,
}

impl Scratch {
    fn new(queue: &'static dyn Queue, len_bytes: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            memory: queue.alloc(len_bytes)?,
            len_bytes,
            successor: OnceLock::new(),
        }))
    }
}

impl Gpu {
    pub fn new(queue: &'static dyn Queue) -> Result<Self> {
        let mut bytes = vec![0; RECIPES_AT];
        let formats = formats::Formats::new(&mut bytes);
        let state = queue.alloc(bytes.len())?;
        // SAFETY: the memory is new, and of this length.
        unsafe { queue.upload(state.handle, 0, &bytes) }?;
        let shared = Shared {
            scratch: Mutex::new(Scratch::new(queue, 256)?),
            may_fault: AtomicBool::new(false),
        };
        Ok(Self {
            queue,
            state,
            formats,
            functions: Default::default(),
            shared: Arc::new(shared),
        })
    }

    /// Enqueues `blocks` blocks of a built-in kernel.
    ///
    /// # Safety
    /// `params` must describe memory within `buffers`, as `declarations.rs` says.
    unsafe fn run<P, const N: usize>(
        &self,
        kernel: &Typed<P, N>,
        blocks: usize,
        buffers: [Option<Handle>; N],
        params: &P,
    ) -> Result<()> {
        const { assert!(N <= MAX_BUFFERS) };
        // SAFETY: `kernel`'s type says that these are its buffers and parameters.
        unsafe { self.run_untyped(&kernel.builtin, blocks, &buffers, Value::of(params)) }
    }

    unsafe fn run_untyped(
        &self,
        kernel: &Builtin,
        blocks: usize,
        buffers: &[Option<Handle>],
        params: Value<'_>,
    ) -> Result<()> {
        let slot = &self.functions[kernel.index];
        let function = match slot.get() {
            Some(function) => function,
            None => {
                let function = self.queue.builtin(kernel)?.function(kernel.symbol)?;
                slot.get_or_init(|| function)
            }
        };
        for first in (0..blocks).step_by(MAX_BLOCKS) {
            let first_block = first as i64;
            // An absent operand is never touched, but OpenCL still wants a buffer for it.
            let mut args = [Value::of(&self.state.handle); MAX_BUFFERS + 3];
            for (arg, buffer) in args[1..].iter_mut().zip(buffers) {
                *arg = buffer.as_ref().map_or(*arg, Value::of);
            }
            let count = buffers.len() + 3;
            args[count - 2..count].copy_from_slice(&[Value::of(&first_block), params]);
            let grid = Grid::new((blocks - first).min(MAX_BLOCKS) as u32, abi::BLOCK as u32);
            // SAFETY: this is the order of every built-in kernel's parameters.
            unsafe { function.launch(&grid, &args[..count]) }?;
        }
        Ok(())
    }

    /// Lends `launches` at least `len_bytes` that no other op touches meanwhile.
    fn with_scratch(
        &self,
        len_bytes: usize,
        launches: impl FnOnce(Handle) -> Result<()>,
    ) -> Result<()> {
        // In a forked child, the lock's holder may be gone.
        self.queue.info().api.probe()?;
        let mut scratch = lock(&self.shared.scratch);
        if scratch.len_bytes < len_bytes {
            let larger = Scratch::new(self.queue, len_bytes.max(scratch.len_bytes / 2 * 3))?;
            *scratch = Arc::clone(scratch.successor.get_or_init(|| larger));
        }
        launches(scratch.memory.handle)
    }

    /// Returns, once, the first bad index or position that a kernel has met.
    fn take_fault(&self) -> Result<()> {
        if !self.shared.may_fault.swap(false, Ordering::AcqRel) {
            return Ok(());
        }
        let mut bytes = [0; size_of::<abi::Fault>()];
        // SAFETY: the state opens with a `Fault`, for which any bytes are valid.
        let fault = unsafe {
            self.queue.download(self.state.handle, 0, &mut bytes)?;
            bytes.as_ptr().cast::<abi::Fault>().read_unaligned()
        };
        let op = match fault.op {
            abi::FAULT_NONE => return Ok(()),
            abi::FAULT_GATHER => "gather",
            abi::FAULT_SCATTER_ADD => "scatter_add",
            abi::FAULT_APPEND => "append",
            abi::FAULT_ROPE => "rope",
            abi::FAULT_ATTENTION => "attention",
            _ => "a kernel",
        };
        // SAFETY: as above, and the queue orders this after the kernels that wrote it.
        unsafe {
            self.queue
                .upload(self.state.handle, 0, &[0; size_of::<abi::Fault>()])
        }?;
        Err(Error::Index {
            op,
            index: fault.index,
            len: fault.len as usize,
        })
    }
}

impl Backend for Gpu {
    fn id(&self) -> DeviceId {
        self.queue.id()
    }

    fn description(&self) -> String {
        self.queue.info().name.clone()
    }

    fn alloc(&self, len_bytes: usize, zeroed: bool) -> Result<Allocation> {
        // Drivers call an absurd size invalid, or promise it and fail later.
        if len_bytes as u64 > self.queue.info().memory_bytes {
            let device = self.id();
            return Err(Error::OutOfMemory { device, len_bytes });
        }
        let memory = self.queue.alloc(len_bytes.max(1))?;
        if zeroed {
            // SAFETY: the memory is new, and of this length.
            unsafe { self.zero(memory.handle, len_bytes) }?;
        }
        Ok(memory)
    }

    unsafe fn upload(&self, to: Handle, offset_bytes: usize, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the contracts are the same.
        unsafe { self.queue.upload(to, offset_bytes, bytes) }
    }

    unsafe fn download(&self, from: Handle, offset_bytes: usize, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return self.sync();
        }
        self.take_fault()?;
        // SAFETY: the contracts are the same.
        unsafe { self.queue.download(from, offset_bytes, bytes) }
    }

    fn sync(&self) -> Result<()> {
        self.take_fault()?;
        self.queue.sync()
    }

    unsafe fn launch(&self, kernel: &Kernel, args: Args<'_>) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.plan(kernel, args) }?;
        if plan::reads_indices(kernel, args) {
            self.shared.may_fault.store(true, Ordering::Release);
        }
        Ok(())
    }

    fn vendor(&self, kernel: &Kernel, args: Args<'_>) -> Option<bool> {
        match kernel {
            Kernel::Matmul { .. } => self.queue.vendor_matmul(args),
            _ => None,
        }
    }

    unsafe fn launch_vendor(&self, _kernel: &Kernel, args: Args<'_>) -> Result<()> {
        if let Some(bias) = args.get(3) {
            let rows = bias.with(bias.layout.broadcast("linear", args[0].shape())?);
            // SAFETY: the broadcast reaches only the bias's own elements.
            unsafe { self.plan(&Kernel::Copy, Args(&[args.get(0), Some(&rows)])) }?;
        }
        self.with_scratch(VENDOR_WORKSPACE_BYTES, |scratch| {
            let workspace = (scratch, VENDOR_WORKSPACE_BYTES);
            // SAFETY: the contracts are the same, and the scratch is locked.
            unsafe {
                self.queue
                    .launch_vendor_matmul(args, args.get(3).is_some(), workspace)
            }
        })
    }

    fn with_stream(&self, call: &dyn Fn(*mut c_void) -> Result<()>) -> Result<()> {
        self.queue.with_stream(call)
    }

    fn instantiate(&self, enqueue: &dyn Fn() -> Result<()>) -> Result<Option<Replay>> {
        let api = self.queue.info().api;
        api.probe()?;
        let used = Arc::clone(&lock(&self.shared.scratch));
        let Some(graph) = self.queue.instantiate(enqueue)? else {
            return Ok(None);
        };
        let shared = Arc::clone(&self.shared);
        Ok(Some(Box::new(move || {
            api.probe()?;
            let _held = (&used, lock(&shared.scratch));
            graph()?;
            shared.may_fault.store(true, Ordering::Release);
            Ok(())
        })))
    }
}
