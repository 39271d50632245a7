dlkern::kernel_table! {
    struct Kernels {
        optional fn launch(n: i32) -> i32;
    }
}

fn launch(kernels: &Kernels) -> i32 {
    unsafe { kernels.launch()(1) }
}

fn main() {}
