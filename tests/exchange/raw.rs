//! The host's own slices and addresses.

use dlkern::ops::{self, Weight};
use dlkern::{DType, Layout, Quant, Route, Tensor, View, ViewMut};

use crate::{assert_refused, counting, cpu};

#[test]
fn an_output_may_be_a_vectors_spare_capacity() {
    let (cpu, values, mut out) = (cpu(), counting(1000), Vec::<f32>::with_capacity(1000));
    let (a, layout) = (
        View::new(&values, &[1000]).unwrap(),
        Layout::contiguous(&[1000]).unwrap(),
    );
    // SAFETY: the capacity has this layout, and `add` writes all of it.
    unsafe {
        let spare = ViewMut::from_raw(&cpu, out.as_mut_ptr().cast(), DType::F32, layout).unwrap();
        assert_eq!(ops::add(&cpu, a, a, spare).unwrap().route, Route::Builtin);
        out.set_len(1000);
    }
    assert!(out.iter().zip(&values).all(|(&sum, x)| sum == 2.0 * x));
}

#[test]
fn bad_addresses_and_layouts_are_refused() {
    let (cpu, mut values) = (cpu(), counting(64));
    let (address, row) = (
        values.as_mut_ptr().cast(),
        Layout::contiguous(&[8]).unwrap(),
    );
    let repeated = Layout::strided(&[2, 8], &[0, 1], 0).unwrap();
    // SAFETY: each layout lies within `values`, or is refused.
    unsafe {
        assert_refused(
            ViewMut::from_raw(&cpu, address, DType::F32, repeated),
            "overlap",
        );
        assert_refused(
            View::from_raw(&cpu, address.byte_add(2), DType::F32, row),
            "aligned",
        );
        assert_refused(
            View::from_raw(&cpu, std::ptr::null(), DType::F32, row),
            "null",
        );
        assert_refused(
            View::from_raw(&cpu, address, Quant::Q8_0.into(), row),
            "whole blocks",
        );
        let lent = Tensor::from_raw(&cpu, address, DType::F32, row, ());
        assert_refused(lent.unwrap().view_mut(), "read-only");

        let nothing = Layout::contiguous(&[0, 8]).unwrap();
        let empty = Tensor::from_raw(&cpu, std::ptr::null(), DType::F32, nothing, ()).unwrap();
        assert!(empty.as_slice::<f32>().unwrap().is_empty());
    }
}

#[test]
fn a_weight_from_borrowed_bytes_outlives_them() {
    let cpu = cpu();
    let floats = Tensor::from_vec(&cpu, counting(20 * 64), &[20, 64]).unwrap();
    let x = floats.narrow(0, 3..5).unwrap();
    for matrix in [floats.quantize(Quant::Q8_0).unwrap(), floats] {
        let mut bytes = matrix.copy().unwrap();
        let view = View::from_bytes(bytes.as_bytes().unwrap(), matrix.dtype(), &[20, 64]).unwrap();
        let weight = Weight::from_view(&cpu, view).unwrap();
        let zero = Tensor::zeros(&cpu, DType::F32, &[20, 64]).unwrap();
        ops::cast(&cpu, &zero, matrix.dtype(), &mut bytes).unwrap();
        let [got, want] =
            [weight, Weight::new(&matrix).unwrap()].map(|weight| x.linear(&weight, None).unwrap());
        assert_eq!(got.to_vec::<f32>().unwrap(), want.to_vec::<f32>().unwrap());
    }
}

#[test]
fn two_parts_of_one_allocation_are_not_taken_for_one() {
    let (cpu, mut values) = (cpu(), counting(8));
    let [first, second] = [0, 4].map(|offset| Layout::strided(&[2, 2], &[2, 1], offset).unwrap());
    let address = values.as_mut_ptr().cast();
    // SAFETY: the two layouts are the halves of `values`.
    let (a, out) = unsafe {
        (
            View::from_raw(&cpu, address, DType::F32, first),
            ViewMut::from_raw(&cpu, address, DType::F32, second),
        )
    };
    let (row, b) = (
        View::new(&[1], &[1]).unwrap(),
        View::new(&[10.0f32, 20.0], &[1, 2]).unwrap(),
    );
    ops::scatter_add(&cpu, a.unwrap(), row, b, out.unwrap()).unwrap();
    assert_eq!(values, [0.0, 1.0, 2.0, 3.0, 0.0, 1.0, 12.0, 23.0]);
}
