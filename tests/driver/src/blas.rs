//! cuBLAS's one product, in f32 or bf16, by its column-major definition.

use crate::state::*;

const STATUS_INVALID_VALUE: i32 = 7;
const STATUS_NOT_SUPPORTED: i32 = 15;

/// A stack of column-major matrices, transposed if `flip` is 1.
#[derive(Clone, Copy)]
struct Matrix {
    address: usize,
    size: usize,
    flip: i32,
    leading: i32,
    stride: i64,
}

impl Matrix {
    /// The rows and columns that are stored, for a matrix that is used with these.
    fn stored(self, rows: i32, columns: i32) -> (i32, i32) {
        if self.flip == 1 {
            (columns, rows)
        } else {
            (rows, columns)
        }
    }

    fn at(self, s: &State, context: usize, batch: i32, row: i32, column: i32) -> Status<*mut u8> {
        let (row, column) = self.stored(row, column);
        let index = i64::from(batch) * self.stride
            + i64::from(column) * i64::from(self.leading)
            + i64::from(row);
        s.check_range(context, self.address, self.size * (index as usize + 1))
            .or(Err(ILLEGAL_ADDRESS))?;
        Ok((self.address + self.size * index as usize) as *mut u8)
    }
}

entries! {
    fn cublasCreate_v2(s, handle: *mut usize) {
        *handle = s.blas.add(0)?;
    }
    fn cublasSetMathMode(s, handle: usize, mode: i32) {
        s.blas.get(handle)?;
        // Any other mode allows rounding that the ops rule out.
        require(mode == 16, STATUS_INVALID_VALUE)?;
    }
    fn cublasSetStream_v2(s, handle: usize, stream: usize) {
        *s.blas.get(handle)? = stream;
    }
    fn cublasSetWorkspace_v2(s, handle: usize, workspace: usize, bytes: usize) {
        s.blas.get(handle)?;
        s.check_range(context()?, workspace, bytes)?;
        require(workspace.is_multiple_of(256), STATUS_INVALID_VALUE)?;
    }
    fn cublasGemmStridedBatchedEx(
        s, handle: usize, flip_a: i32, flip_b: i32, m: i32, n: i32, k: i32, alpha: *const f32,
        a: usize, a_type: i32, lda: i32, a_stride: i64, b: usize, b_type: i32, ldb: i32, b_stride: i64,
        beta: *const f32, c: usize, c_type: i32, ldc: i32, c_stride: i64, batches: i32, compute: i32, algorithm: i32
    ) {
        let types_fit = [0, 14].contains(&a_type) && b_type == a_type && [0, a_type].contains(&c_type);
        require(types_fit && [compute, algorithm] == [68, -1], STATUS_NOT_SUPPORTED)?;
        let [size, c_size] = [a_type, c_type].map(|code| if code == 0 { 4 } else { 2 });
        let read = |at: *mut u8, size| match size {
            4 => *at.cast::<f32>(),
            _ => f32::from_bits(u32::from(*at.cast::<u16>()) << 16),
        };
        let a = Matrix { address: a, size, flip: flip_a, leading: lda, stride: a_stride };
        let b = Matrix { address: b, size, flip: flip_b, leading: ldb, stride: b_stride };
        let c = Matrix { address: c, size: c_size, flip: 0, leading: ldc, stride: c_stride };
        require(lda >= a.stored(m, k).0 && ldb >= b.stored(k, n).0 && ldc >= m, STATUS_INVALID_VALUE)?;
        let (stream, context, alpha, beta) = (*s.blas.get(handle)?, context()?, *alpha, *beta);
        s.enqueue(stream, move |s| {
            for (batch, index) in (0..batches).flat_map(|batch| (0..m * n).map(move |index| (batch, index))) {
                let (row, column, mut sum) = (index % m, index / m, 0.0);
                for depth in 0..k {
                    sum += read(a.at(s, context, batch, row, depth)?, size) * read(b.at(s, context, batch, depth, column)?, size);
                }
                let out = c.at(s, context, batch, row, column)?;
                let bits = f32::to_bits(alpha * sum + if beta == 0.0 { 0.0 } else { beta * read(out, c_size) });
                match c_size {
                    4 => *out.cast() = bits,
                    _ => *out.cast() = (bits.saturating_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16,
                }
            }
            Ok(())
        })?;
    }
}
