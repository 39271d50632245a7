//! What ops allocate besides their results.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use dlkern::ops::{self, Attention};
use dlkern::{DType, Device, Quant, Route, Tensor, View, ViewMut};

use super::threads;
use crate::attention::CACHES;
use crate::capture::{Decoder, index};
use crate::harness::{cpus, label, too_large};

/// Counts for each thread, so the devices here have only the caller's.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

fn count(layout: Layout) -> Layout {
    ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
    layout
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(count(layout)) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(count(layout)) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn bytes_allocated<T>(work: impl FnOnce() -> dlkern::Result<T>) -> usize {
    let before = ALLOCATED.get();
    work().unwrap();
    ALLOCATED.get().wrapping_sub(before)
}

#[test]
fn decoding_and_ops_on_slices_allocate_nothing() {
    for (device, dtype) in
        cpus(&threads(1)).flat_map(|device| CACHES.map(|dtype| (device.clone(), dtype)))
    {
        let decoder = Decoder::new(&device, 1500);
        let (token, mut position, mut cache) =
            (index(&device, 3), index(&device, 0), decoder.cache(dtype));
        let (graph, _) = device
            .capture(|| decoder.step(&token, (&position).into(), &mut cache))
            .unwrap();
        let (a, mut out) = ([1.0f32; 64], [0.0f32; 64]);
        let mut step = |at: i64| {
            position.write(&[at])?;
            graph.replay()?;
            ops::softmax(
                &device,
                View::new(&a, &[2, 32])?,
                -1,
                ViewMut::new(&mut out, &[2, 32])?,
            )
            .map(drop)
        };
        // Scratch memory is kept from the first step, which must allow for a full cache.
        step(0).unwrap();
        let bytes = bytes_allocated(|| [1, 2, 70, 600, 1499].into_iter().try_for_each(step));
        assert_eq!(bytes, 0, "{dtype} on {}", label(&device));
    }
}

#[test]
fn large_attention_and_quantised_products_need_only_tiles() {
    if too_large() {
        return;
    }
    let cpu = Device::cpu_with(threads(1))
        .unwrap()
        .require(Route::Builtin);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&cpu, dtype, shape).unwrap();
    let seen = bytes_allocated(|| zeros(DType::U8, &[1]).broadcast(&[4 << 20])?.copy());
    assert!(seen >= 4 << 20, "the count misses the device's memory");

    // The scores of one head would take 4 MiB, and its keys in f32 8 MiB.
    for (dtype, queries) in CACHES
        .into_iter()
        .flat_map(|dtype| [(dtype, 1), (dtype, 32)])
    {
        let (q, cache) = (
            zeros(DType::F32, &[1, 2, queries, 64]),
            zeros(dtype, &[1, 1, 32_768, 64]),
        );
        let bytes = bytes_allocated(|| q.attention(&cache, &cache, Attention::causal()));
        assert!(
            bytes < 1 << 20,
            "{queries} queries over {dtype} took {bytes} bytes"
        );
    }
    // Expanded to one byte a value, the weight would take 8 MiB.
    let (a, weight) = (
        zeros(DType::F32, &[9, 2048]),
        zeros(Quant::Q4K.into(), &[4096, 2048]),
    );
    let bytes = bytes_allocated(|| a.linear(&weight, None));
    assert!(bytes < 2 << 20, "a quantised product took {bytes} bytes");
}
