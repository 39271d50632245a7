//! ndarray.

use dlkern::{DType, Quant, Route, Tensor, View, ViewMut, ops};
use ndarray::{Array, Array2, Array3, Axis, s};

use crate::{assert_refused, counting, cpu};

fn cube() -> Array3<f32> {
    Array::from_shape_vec((3, 4, 70), counting(840)).unwrap()
}

#[test]
fn strided_arrays_are_read_and_written_where_they_lie() {
    let (a, mut out) = (cube(), Array3::from_elem((3, 4, 70), -0.5f32));
    let input = a.slice(s![..;2, 1.., ..;2]);
    // The odd columns stay borrowed by someone else meanwhile.
    let (even, mut odd) = out.multi_slice_mut((s![1.., ..3, ..;2], s![1.., ..3, 1..;2]));
    odd.fill(7.0);
    let (from, to) = (
        View::from_array(input).unwrap(),
        ViewMut::from_array(even).unwrap(),
    );
    assert_eq!(from.as_ptr().unwrap(), input.as_ptr().cast());
    assert_eq!(ops::neg(&cpu(), from, to).unwrap().route, Route::Builtin);

    let mut want = Array3::from_elem((3, 4, 70), -0.5f32);
    want.slice_mut(s![1.., ..3, ..;2]).assign(&-&input);
    want.slice_mut(s![1.., ..3, 1..;2]).fill(7.0);
    assert_eq!(out, want);
}

#[test]
fn views_come_back_as_the_same_arrays() {
    let a = cube();
    let row = a.slice(s![..1, 2..3, ..]);
    for array in [
        a.view(),
        a.view().permuted_axes([2, 0, 1]),
        row.broadcast((5, 6, 70)).unwrap(),
        a.slice(s![1..2;-1, .., 3..9]),
        a.slice(s![.., 2..2, ..;-1]),
    ] {
        let view = View::from_array(array).unwrap();
        assert_eq!(view.to_array::<f32>().unwrap(), array.into_dyn());
        let copy = view.to_tensor(&cpu()).unwrap().to_vec::<f32>().unwrap();
        assert!(array.iter().eq(&copy));
    }
}

#[test]
fn an_owned_array_becomes_a_tensor_in_place() {
    let mut array = cube().reversed_axes();
    array.slice_axis_inplace(Axis(0), (5..).into());
    let (mut want, first) = (array.clone().into_dyn(), array.as_ptr());
    let mut tensor = Tensor::from_array(&cpu(), array).unwrap();
    assert_eq!(tensor.view().as_ptr().unwrap(), first.cast());

    tensor.view_mut().unwrap().into_array::<f32>().unwrap()[[1, 2, 0]] = -1.0;
    want[[1, 2, 0]] = -1.0;
    assert!(want.iter().eq(&tensor.to_vec::<f32>().unwrap()));
    let empty = Tensor::from_array(&cpu(), Array2::<i64>::zeros((0, 3))).unwrap();
    assert_eq!(empty.view().to_array::<i64>().unwrap().shape(), [0, 3]);
}

#[test]
fn what_an_array_cannot_be_is_refused() {
    let (a, cpu) = (cube(), cpu());
    assert_refused(View::from_array(a.slice(s![..;-1, .., ..])), "backwards");
    assert_refused(
        View::from_array(&Array::<f32, _>::zeros(vec![1; 9])),
        "9 axes",
    );
    assert_refused(View::from_array(&a).unwrap().to_array::<i32>(), "f32");
    let blocks = Tensor::zeros(&cpu, Quant::Q8_0.into(), &[32]).unwrap();
    assert_refused(blocks.view().to_array::<u8>(), "q8_0");

    // A replay on another thread would race with a reference.
    let mut x = Tensor::zeros(&cpu, DType::F32, &[2]).unwrap();
    let (graph, y) = cpu.capture(|| x.neg()).unwrap();
    assert_refused(y.view().to_array::<f32>(), "replay");
    assert_refused(x.view_mut().unwrap().into_array::<f32>(), "replay");
    assert_refused(x.as_mut_slice::<f32>(), "replay");
    drop(graph);
    x.as_mut_slice::<f32>().unwrap()[1] = 3.0;
    assert_eq!(x.to_vec::<f32>().unwrap(), [0.0, 3.0]);
}
