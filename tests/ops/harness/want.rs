//! An expected result, and how far from it a kernel may be.

use dlkern::{DType, Device, Route, Tensor};

use super::data::{Data, indices, round};
use super::{REPORT, label, note};

/// Each element may be off by its rounding to `dtype`, plus `tolerance` times its own scale.
///
/// The scale is what errors of f32 arithmetic grow with: the value itself for a function of one
/// element, and the size of the terms for a sum.
#[derive(Clone)]
pub struct Want {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The value and its scale.
    elements: Vec<(f64, f64)>,
    /// `None` asks for the very values.
    tolerance: Option<f64>,
}

impl Want {
    pub fn exactly(data: &Data) -> Self {
        let elements = data.values.iter().map(|&value| (value, 0.0)).collect();
        Self {
            dtype: data.dtype,
            shape: data.shape.clone(),
            elements,
            tolerance: None,
        }
    }

    /// `element` gives a value and its scale.
    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        tolerance: f64,
        mut element: impl FnMut(&[usize]) -> (f64, f64),
    ) -> Self {
        let mut elements = Vec::new();
        indices(shape, |index| elements.push(element(index)));
        Self {
            dtype,
            shape: shape.into(),
            elements,
            tolerance: Some(tolerance),
        }
    }

    /// `row` gives the elements along the last axis, for an index of the others.
    pub fn from_rows(
        dtype: DType,
        shape: &[usize],
        tolerance: f64,
        mut row: impl FnMut(&[usize]) -> Vec<(f64, f64)>,
    ) -> Self {
        let mut elements = Vec::new();
        indices(&shape[..shape.len() - 1], |index| {
            elements.extend(row(index))
        });
        assert_eq!(elements.len(), shape.iter().product::<usize>());
        Self {
            dtype,
            shape: shape.into(),
            elements,
            tolerance: Some(tolerance),
        }
    }

    pub fn tolerance(self, tolerance: f64) -> Self {
        Self {
            tolerance: Some(tolerance),
            ..self
        }
    }

    pub fn len(&self) -> usize {
        self.elements.len()
    }

    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.elements.iter().map(|(value, _)| *value)
    }

    /// Checks a tensor that an op's method made, and where and how it was made.
    #[track_caller]
    pub fn check_tensor(&self, got: &Tensor, device: &Device, route: Route) {
        let what = format!("{:?} on {}", got.dispatch(), label(device));
        assert_eq!(
            (got.device().id(), got.route()),
            (device.id(), Some(route)),
            "{what}"
        );
        self.check(&Data::read(got), &what);
    }

    #[track_caller]
    pub fn check(&self, got: &Data, what: &str) {
        assert_eq!((got.dtype, &got.shape), (self.dtype, &self.shape), "{what}");
        let (mut worst, mut wrong) = (0.0f64, Vec::new());
        for (place, (&got, &(want, scale))) in got.values.iter().zip(&self.elements).enumerate() {
            let error = self.error(got, want, scale);
            worst = worst.max(error);
            if error > self.tolerance.unwrap_or(0.0) {
                wrong.push((place, got, want));
            }
        }
        if *REPORT && self.tolerance.is_some() {
            note(&format!("error {worst:.2e} {what}"));
        }
        assert!(
            wrong.is_empty(),
            "{what}: {} of {} elements are wrong, by up to {worst:.2e} of their scale, where {:?} is allowed; \
             (place, got, want): {:?}",
            wrong.len(),
            self.len(),
            self.tolerance,
            &wrong[..wrong.len().min(6)],
        );
    }

    /// The error beyond rounding, in units of `scale`.
    fn error(&self, got: f64, want: f64, scale: f64) -> f64 {
        let all_or_nothing = |right| if right { 0.0 } else { f64::INFINITY };
        if want.is_nan() || got.is_nan() {
            return all_or_nothing(want.is_nan() && got.is_nan());
        } else if self.tolerance.is_none() {
            return all_or_nothing(got.to_bits() == want.to_bits());
        } else if want.is_infinite() || got.is_infinite() {
            return all_or_nothing(got == round(self.dtype, want));
        }
        // Half a unit in the last place; and a GPU may flush subnormal f32 values to zero.
        let (relative, least) = match self.dtype {
            DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
            DType::BF16 => (2f64.powi(-8), f32::MIN_POSITIVE.into()),
            _ => (2f64.powi(-24), f32::MIN_POSITIVE.into()),
        };
        let binade = f64::from_bits(got.abs().max(want.abs()).to_bits() & f64::INFINITY.to_bits());
        let beyond = (got - want).abs() - (relative * binade).max(least);
        if beyond <= 0.0 {
            0.0
        } else {
            beyond / scale.abs()
        }
    }
}
