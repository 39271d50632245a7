//! A fault for `cargo xtask asan` and `valgrind` to find, which shows that they see tensors' memory.

use dlkern::{DType, Device, Tensor};

#[test]
#[ignore = "it reads out of bounds, and only under a memory checker"]
fn a_read_past_a_large_tensor() {
    if std::env::var_os("DLKERN_TEST_PLANT").is_none() {
        return crate::common::skip("only a memory checker should run it");
    }
    let tensor = Tensor::zeros(&Device::cpu().unwrap(), DType::U8, &[1_000_003]).unwrap();
    let end = tensor.as_bytes().unwrap().as_ptr_range().end;
    // SAFETY: it is not, which is the point. The checker stops or reports this read.
    std::hint::black_box(unsafe { end.read_volatile() });
}
