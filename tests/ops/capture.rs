//! Capture and replay.

use dlkern::ops::{Attention, KvCache, Position, Rope, Weight};
use dlkern::{DType, Device, Error, Op, Quant, Result, Tensor, View, ops};

use crate::harness::{Data, devices, label};

const HEADS: usize = 4;
const HEAD: usize = 32;
pub const WIDTH: usize = HEADS * HEAD;

/// One decoder layer with an embedding before it.
pub struct Decoder {
    table: Tensor,
    gain: Tensor,
    projections: [Weight; 4],
    angles: [Tensor; 2],
    capacity: usize,
}

impl Decoder {
    pub fn new(device: &Device, capacity: usize) -> Self {
        let random = |dtype, shape: &[usize]| Data::between(dtype, shape, -0.3, 0.3).tensor(device);
        let weights = [
            (DType::BF16, WIDTH),
            (DType::F32, 2 * HEAD),
            (Quant::Q8_0.into(), 2 * HEAD),
            (Quant::Q4_0.into(), WIDTH),
        ];
        Self {
            table: random(DType::F32, &[50, WIDTH]),
            gain: random(DType::F32, &[WIDTH]),
            projections: weights
                .map(|(dtype, rows)| Weight::new(&random(dtype, &[rows, WIDTH])).unwrap()),
            angles: [0; 2].map(|_| random(DType::F32, &[capacity, HEAD / 2])),
            capacity,
        }
    }

    pub fn cache(&self, dtype: DType) -> KvCache {
        KvCache::new(self.table.device(), dtype, [1, 2, self.capacity, HEAD]).unwrap()
    }

    pub fn step(
        &self,
        tokens: &Tensor,
        position: Position<'_>,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let (x, count) = (self.table.gather(tokens, 0)?, tokens.shape()[0]);
        let normed = x.rms_norm(&self.gain, 1e-6)?;
        let project = |which: usize, heads| {
            normed
                .linear(&self.projections[which], None)?
                .reshape(&[1, count, heads, HEAD])?
                .transpose(1, 2)
        };
        let rope = Rope::new(&self.angles[0], &self.angles[1]).at(position);
        let (q, k, v) = (
            project(0, HEADS)?.rope(rope)?,
            project(1, 2)?.rope(rope)?,
            project(2, 2)?,
        );
        let (keys, values) = cache.append_at(&k, &v, position)?;
        let mixed = q.attention(keys, values, Attention::causal().at(position))?;
        let update = mixed
            .transpose(1, 2)?
            .reshape(&[count, WIDTH])?
            .linear(&self.projections[3], None)?;
        let (normed, sum) = update.add_rms_norm(&x, &self.gain, 1e-6)?;
        normed.swiglu(&sum)?.softmax(-1)
    }
}

pub fn index(device: &Device, value: i64) -> Tensor {
    Tensor::from_slice(device, &[value], &[1]).unwrap()
}

fn check_replay(device: &Device, dtype: DType, steps: usize) {
    let decoder = Decoder::new(device, steps);
    let (mut token, mut position) = (index(device, 0), index(device, 0));
    let (mut replayed, mut eager) = (decoder.cache(dtype), decoder.cache(dtype));
    let (graph, out) = device
        .capture(|| decoder.step(&token, (&position).into(), &mut replayed))
        .unwrap();
    assert!(graph.launches() >= 12, "{graph:?}");
    let mut last = Vec::new();
    for step in 0..steps as i64 {
        token.write(&[step * 7 % 50]).unwrap();
        position.write(&[step]).unwrap();
        graph.replay().unwrap();
        let want = decoder
            .step(&token, (&position).into(), &mut eager)
            .unwrap()
            .to_vec::<f32>()
            .unwrap();
        assert!(want != last && want.iter().all(|value| value.is_finite()));
        assert_eq!(
            out.to_vec::<f32>().unwrap(),
            want,
            "step {step} with {dtype} on {}",
            label(device)
        );
        last = want;
    }
}

#[test]
fn replay_equals_eager_decoding_bit_for_bit() {
    for device in devices() {
        check_replay(device, DType::F16, 20);
        check_replay(device, Quant::Q8_0.into(), 4);
    }
}

#[test]
fn composed_routes_replay_too() {
    devices()
        .iter()
        .for_each(|device| check_replay(&device.disable(&Op::ALL), DType::F32, 3));
}

#[test]
fn a_capture_runs_nothing_and_each_replay_runs_once() {
    for device in devices() {
        let mut count = Tensor::zeros(device, DType::F32, &[3]).unwrap();
        let one = Tensor::from_slice(device, &[1.0f32], &[]).unwrap();
        let (graph, _) = device
            .capture(|| ops::add(device, ops::InPlace, &one, &mut count))
            .unwrap();
        for replays in 0..3 {
            assert_eq!(count.to_vec::<f32>().unwrap(), [replays as f32; 3]);
            graph.replay().unwrap();
        }
    }
}

#[test]
fn a_graph_owns_inputs_that_were_dropped() {
    for device in devices() {
        let data = Data::numbered(DType::F32, &[1000]);
        let a = data.tensor(device);
        let (graph, out) = device.capture(|| a.neg()?.mul(&a)?.sub(&a)).unwrap();
        drop(a);
        // These would take the freed memory, of the input and of the intermediate results.
        let others: Vec<_> = (0..8)
            .map(|_| Tensor::from_slice(device, &[7.0f32; 1000], &[1000]).unwrap())
            .collect();
        graph.replay().unwrap();
        let want: Vec<_> = data.values.iter().map(|x| -x * x - x).collect();
        assert_eq!(Data::read(&out).values, want);
        assert!(
            others
                .iter()
                .all(|other| other.to_vec::<f32>().unwrap() == [7.0; 1000])
        );
    }
}

#[test]
fn what_cannot_be_recorded_is_an_error_and_the_device_stays_usable() {
    for device in devices() {
        let mut a = Tensor::from_slice(device, &[1.0f32, 2.0], &[2]).unwrap();
        let (graph, _) = device.capture(|| a.neg()).unwrap();
        let attempts = [
            device.capture(|| a.neg()?.to_vec::<f32>().map(drop)),
            device.capture(|| a.write(&[3.0f32, 4.0])),
            device.capture(|| device.sync()),
            device.capture(|| graph.replay()),
            device.capture(|| device.capture(|| Ok(())).map(drop)),
        ];
        for attempt in attempts {
            assert!(matches!(attempt, Err(Error::Capture(_))), "{attempt:?}");
        }
        assert!(
            device
                .capture(|| a.add(View::new(&[1.0f32], &[])?))
                .is_err()
        );
        assert_eq!(a.add(&a).unwrap().to_vec::<f32>().unwrap(), [2.0, 4.0]);
    }
}

#[test]
fn another_thread_works_during_a_capture_and_can_replay_it() {
    for device in devices() {
        let a = Tensor::from_slice(device, &[1.0f32, 2.0], &[2]).unwrap();
        let elsewhere = |work: &(dyn Fn() -> Result<()> + Sync)| {
            std::thread::scope(|scope| scope.spawn(work).join().unwrap())
        };
        let record = || {
            elsewhere(&|| {
                a.neg()?
                    .to_vec::<f32>()
                    .map(|values| assert_eq!(values, [-1.0, -2.0]))
            })?;
            a.mul(&a)
        };
        let (graph, out) = device.capture(record).unwrap();
        assert_eq!(graph.launches(), 1);
        elsewhere(&|| graph.replay()).unwrap();
        assert_eq!(out.to_vec::<f32>().unwrap(), [1.0, 4.0]);
    }
}
