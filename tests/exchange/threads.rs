//! rayon.

use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex};

use dlkern::{CpuOptions, Device, Rayon, Tensor, Threads};
use rayon_core::{ThreadPool, ThreadPoolBuilder, current_thread_index};

use crate::counting;

fn pool(count: usize) -> Arc<ThreadPool> {
    Arc::new(ThreadPoolBuilder::new().num_threads(count).build().unwrap())
}

fn on(threads: Arc<dyn Threads>) -> Device {
    Device::cpu_with(CpuOptions::default().executor(threads)).unwrap()
}

fn product(device: &Device) -> Vec<f32> {
    let a = Tensor::from_vec(device, counting(96 * 128), &[96, 128])
        .unwrap()
        .sin()
        .unwrap();
    a.linear(&a, None)
        .unwrap()
        .softmax(-1)
        .unwrap()
        .to_vec()
        .unwrap()
}

#[test]
fn work_runs_at_once_on_the_caller_and_the_pools_threads() {
    let places = |threads: &dyn Threads| {
        let (all, seen) = (Barrier::new(3), Mutex::new(HashSet::new()));
        threads.run(3, &|_| {
            seen.lock().unwrap().insert(current_thread_index());
            all.wait();
        });
        seen.into_inner().unwrap()
    };
    let pool = pool(3);
    let outside = places(&*pool);
    assert!(outside.len() == 3 && outside.contains(&None));
    assert_eq!(pool.install(|| places(&Rayon)), [0, 1, 2].map(Some).into());
}

#[test]
fn results_are_the_same_also_from_within_the_pools_own_jobs() {
    let (pool, want) = (
        pool(4),
        product(&Device::cpu_with(CpuOptions::default().threads(1)).unwrap()),
    );
    for device in [on(pool.clone()), pool.install(|| on(Arc::new(Rayon)))] {
        assert_eq!((device.threads(), &product(&device)), (Some(4), &want));
        // A thread that waits within one op takes up another job, and so another op.
        pool.scope(|scope| {
            (0..16).for_each(|_| scope.spawn(|_| assert_eq!(product(&device), want)))
        });
    }
}
