//! The self-test's inputs, and its result in float64, by no code of the library.

pub const TOKENS: usize = 64;
pub const HEADS: usize = 8;
pub const KV_HEADS: usize = 2;
pub const HEAD: usize = 64;
pub const WIDTH: usize = HEADS * HEAD;
pub const EPS: f32 = 1e-6;

/// Row-major inputs; each weight has rows of `WIDTH`.
pub struct Block {
    pub x: Vec<f32>,
    pub gain: Vec<f32>,
    pub q: Vec<f32>,
    pub k: Vec<f32>,
    pub v: Vec<f32>,
    pub o: Vec<f32>,
    pub cos: Vec<f32>,
    pub sin: Vec<f32>,
}

fn dot<T: Copy + Into<f64>>(a: &[f64], b: &[T]) -> f64 {
    a.iter().zip(b).map(|(a, &b)| a * b.into()).sum()
}

fn project(row: &[f64], weight: &[f32]) -> Vec<f64> {
    weight
        .chunks(WIDTH)
        .map(|weights| dot(row, weights))
        .collect()
}

impl Block {
    pub fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = |rows: usize, size: f32| {
            (0..rows * WIDTH)
                .map(|_| (2.0 * rng.f32() - 1.0) * size)
                .collect()
        };
        let angles = (0..TOKENS * HEAD / 2).map(|i| {
            let (token, pair) = (i / (HEAD / 2), i % (HEAD / 2));
            token as f32 * 10_000f32.powf(-2.0 * pair as f32 / HEAD as f32)
        });
        Self {
            x: random(TOKENS, 1.0),
            gain: random(1, 1.5),
            q: random(WIDTH, 0.1),
            k: random(KV_HEADS * HEAD, 0.1),
            v: random(KV_HEADS * HEAD, 0.1),
            o: random(WIDTH, 0.1),
            cos: angles.clone().map(f32::cos).collect(),
            sin: angles.map(f32::sin).collect(),
        }
    }

    fn turned(&self, token: usize, mut heads: Vec<f64>) -> Vec<f64> {
        for (first, second) in heads
            .chunks_mut(HEAD)
            .map(|head| head.split_at_mut(HEAD / 2))
        {
            for (pair, (x, y)) in first.iter_mut().zip(second).enumerate() {
                let [cos, sin] =
                    [&self.cos, &self.sin].map(|table| f64::from(table[token * HEAD / 2 + pair]));
                (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
            }
        }
        heads
    }

    /// `x + attention(rms_norm(x)) · oᵀ`, a token at a time.
    pub fn evaluate(&self) -> Vec<f64> {
        let (mut keys, mut values, mut out) = (Vec::new(), Vec::new(), Vec::new());
        for (token, x) in self.x.chunks(WIDTH).enumerate() {
            let x: Vec<f64> = x.iter().copied().map(f64::from).collect();
            let size = (dot(&x, &x) / WIDTH as f64 + f64::from(EPS)).sqrt();
            let normed: Vec<_> = x
                .iter()
                .zip(&self.gain)
                .map(|(x, &gain)| x / size * f64::from(gain))
                .collect();
            keys.push(self.turned(token, project(&normed, &self.k)));
            values.push(project(&normed, &self.v));

            let mut mixed = Vec::new();
            for (head, query) in self
                .turned(token, project(&normed, &self.q))
                .chunks(HEAD)
                .enumerate()
            {
                let start = head / (HEADS / KV_HEADS) * HEAD;
                let weight =
                    |key: &Vec<f64>| (dot(query, &key[start..]) / (HEAD as f64).sqrt()).exp();
                let weights: Vec<_> = keys.iter().map(weight).collect();
                let column = |i| {
                    weights
                        .iter()
                        .zip(&values)
                        .map(|(weight, value)| weight * value[start + i])
                        .sum::<f64>()
                };
                let total: f64 = weights.iter().sum();
                mixed.extend((0..HEAD).map(|i| column(i) / total));
            }
            out.extend(
                project(&mixed, &self.o)
                    .iter()
                    .zip(&x)
                    .map(|(update, x)| update + x),
            );
        }
        out
    }
}
