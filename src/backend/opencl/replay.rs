//! OpenCL 1.2 has no graphs. A replay here is the planned launches, queued again as they are.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::program::Kernel;
use crate::Result;
use crate::backend::Replay;
use crate::backend::gpu::{Finally, Grid, Value};

struct Launch {
    kernel: Arc<Kernel>,
    grid: Grid,
    /// Each argument's length and bytes, aligned as a handle is.
    args: Vec<(usize, Vec<MaybeUninit<u64>>)>,
}

thread_local! {
    static RECORDED: RefCell<Option<Vec<Launch>>> = const { RefCell::new(None) };
}

/// Keeps the launch, and says so, if this thread is recording.
pub(super) fn record(kernel: &Arc<Kernel>, grid: &Grid, args: &[Value<'_>]) -> bool {
    let copy = |arg: &Value<'_>| {
        let mut words = vec![MaybeUninit::uninit(); arg.len_bytes.div_ceil(8)];
        // SAFETY: a `Value` borrows this many bytes, and `words` has room for them.
        unsafe {
            words
                .as_mut_ptr()
                .cast::<u8>()
                .copy_from_nonoverlapping(arg.address.cast(), arg.len_bytes)
        };
        (arg.len_bytes, words)
    };
    let launch = || Launch {
        kernel: kernel.clone(),
        grid: *grid,
        args: args.iter().map(copy).collect(),
    };
    // Once a thread's locals are gone it is not recording.
    let pushed = RECORDED.try_with(|recorded| {
        recorded
            .borrow_mut()
            .as_mut()
            .map(|launches| launches.push(launch()))
    });
    matches!(pushed, Ok(Some(())))
}

pub(super) fn instantiate(enqueue: &dyn Fn() -> Result<()>) -> Result<Replay> {
    RECORDED.set(Some(Vec::new()));
    let _end = Finally(|| RECORDED.set(None));
    enqueue()?;
    let launches = RECORDED.take().unwrap_or_default();
    Ok(Box::new(move || {
        launches
            .iter()
            .try_for_each(|Launch { kernel, grid, args }| {
                let args = args
                    .iter()
                    .map(|(len_bytes, words)| (words.as_ptr().cast(), *len_bytes));
                // SAFETY: whoever holds a `Replay` holds the memory that its launches use.
                unsafe { kernel.enqueue(grid, args) }
            })
    }))
}
