//! Calls to functions whose signature is known only at run time.

mod trampoline;
mod types;
mod value;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

pub use trampoline::{Abi, MAX_ARGUMENTS};
use trampoline::{Frame, trampoline};
pub use types::{Element, Signature, Type};
use value::Width;
pub use value::{CType, Pointee, Stream, Value};

use super::Symbol;

/// A signature cannot be called, or the arguments do not fit it. Nothing was called.
#[derive(Clone, Copy, Debug, thiserror::Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallError {
    /// The signature has this many parameters, which is more than [`MAX_ARGUMENTS`].
    #[error("a signature may have {MAX_ARGUMENTS} parameters, and this one has {0}")]
    TooManyParameters(usize),
    /// The signature holds this type, where no trampoline can pass it.
    #[error("`{0}` cannot be passed: only integers, floats and pointers can")]
    Unpassable(Type),
    /// The number of arguments is not the signature's.
    #[error("the function takes {expected} arguments, but {given} were given")]
    Count {
        /// The signature's number.
        expected: usize,
        /// The caller's number.
        given: usize,
    },
    /// An argument's type is not the signature's.
    #[error("argument {index} (from 0) is `{given}`, but the function takes `{expected}`")]
    Argument {
        /// Its position, from 0.
        index: usize,
        /// The signature's type.
        expected: Type,
        /// The argument's type.
        given: Type,
    },
    /// This target has no trampoline.
    #[error("there is no trampoline for this target (unsupported_platform)")]
    UnsupportedPlatform,
}

/// One parameter: the code of its type, and its byte offset in the frame.
#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    code: u32,
    offset: u32,
}

/// A function, prepared once for calls with a signature that is known only at run time.
///
/// ```
/// # #[cfg(all(target_os = "linux", target_env = "gnu", not(target_feature = "crt-static")))] {
/// use dlkern::loader::{Function, Library};
///
/// // SAFETY: libm's initialisers are harmless, and this is the signature of `ldexp`.
/// let libm = unsafe { Library::open("libm.so.6")? };
/// let ldexp = Function::new(libm.function("ldexp")?, &"(f64, i32) -> f64".parse()?)?;
/// let result = unsafe { ldexp.call(&[1.5f64.into(), 3i32.into()])? };
/// assert_eq!(result.get::<f64>(), Some(12.0));
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Function {
    target: usize,
    count: usize,
    stack_bytes: usize,
    result_code: u32,
    result_width: Width,
    returns_float: bool,
    slots: [Slot; MAX_ARGUMENTS],
}

impl Function {
    /// Works out where each argument of `symbol` goes.
    pub fn new(symbol: Symbol, signature: &Signature) -> Result<Self, CallError> {
        Self::prepare(symbol.address() as usize, signature)
    }

    /// Like [`new`](Self::new), for code that no library exports, such as a JIT compiler's.
    pub fn at(address: NonNull<c_void>, signature: &Signature) -> Result<Self, CallError> {
        Self::prepare(address.as_ptr() as usize, signature)
    }

    fn prepare(target: usize, signature: &Signature) -> Result<Self, CallError> {
        let abi = Abi::HOST.ok_or(CallError::UnsupportedPlatform)?;
        let Signature { parameters, result } = signature;
        if parameters.len() > MAX_ARGUMENTS {
            return Err(CallError::TooManyParameters(parameters.len()));
        }
        let unpassable = parameters
            .iter()
            .find(|of| matches!(of, Type::Void | Type::Other));
        if let Some(&of) = unpassable.or((*result == Type::Other).then_some(result)) {
            return Err(CallError::Unpassable(of));
        }
        let mut slots = [Slot::default(); MAX_ARGUMENTS];
        let stack_bytes = abi.lay_out(parameters, |index, offset| {
            slots[index] = Slot {
                code: parameters[index].code(),
                offset: offset as u32,
            };
        });
        Ok(Self {
            target,
            count: parameters.len(),
            stack_bytes,
            result_code: result.code(),
            result_width: Width::of(*result),
            returns_float: result.is_float(),
            slots,
        })
    }

    /// Checks the arguments against the signature, and calls the function. As in C, a `*mut T`
    /// may be given for a `*const T`, and any pointer for one to `void`.
    ///
    /// # Safety
    /// The signature is the function's true one (a variadic function has none), and the
    /// arguments meet the function's own requirements.
    #[inline]
    pub unsafe fn call(&self, arguments: &[Value]) -> Result<Value, CallError> {
        if arguments.len() != self.count {
            return Err(CallError::Count {
                expected: self.count,
                given: arguments.len(),
            });
        }
        let mut frame = MaybeUninit::<Frame>::uninit();
        let mut differences = 0;
        for (argument, slot) in arguments.iter().zip(&self.slots) {
            differences |= argument.code ^ slot.code;
            // SAFETY: `lay_out` leaves 8 bytes of frame after each offset. Where Apple packs the
            // stack, the bytes written past an argument are overwritten by the next.
            unsafe {
                let place = frame.as_mut_ptr().byte_add(slot.offset as usize);
                place.cast::<u64>().write_unaligned(argument.bits);
            }
        }
        if differences != 0 {
            self.check_conversions(arguments)?;
        }
        // SAFETY: the frame holds each argument where the convention puts it, and the caller
        // vouches for the signature.
        let returned = unsafe { trampoline(frame.as_ptr(), self.target, self.stack_bytes) };
        let bits = if self.returns_float {
            returned.float.to_bits()
        } else {
            returned.integer
        };
        Ok(Value {
            bits: self.result_width.extend(bits),
            code: self.result_code,
        })
    }

    #[cold]
    fn check_conversions(&self, arguments: &[Value]) -> Result<(), CallError> {
        for (index, (argument, slot)) in arguments.iter().zip(&self.slots).enumerate() {
            if argument.code == slot.code {
                continue;
            }
            match (argument.type_of(), Type::from_code(slot.code)) {
                (Type::Mut(from), Type::Const(to) | Type::Mut(to))
                | (Type::Const(from), Type::Const(to))
                    if to == from || to == Element::Void => {}
                (given, expected) => {
                    return Err(CallError::Argument {
                        index,
                        expected,
                        given,
                    });
                }
            }
        }
        Ok(())
    }
}
