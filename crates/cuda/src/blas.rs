//! Large matrix products, through cuBLASLt.
//!
//! Sums are in f32 and never in TF32. The algorithm is the library's first suggestion for the shape and is never chosen
//! by timing, so every run gives the same bits.

use std::ffi::c_void;
use std::ptr;

use dipper_ops::{Error, Format, Result, Weights};
use hashbrown::HashMap;

use crate::Cuda;
use crate::driver::Address;
use crate::libraries::cublaslt::{
    self as sys, cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulPreferenceAttributes_t as Wish,
    cublasStatus_t,
};

/// The library's own workspace, of the size that NVIDIA advises for Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;
/// No kernel gains from more.
const BEST_ALIGNMENT: u32 = 16;
/// Prompts of ever new lengths must not fill the memory with plans.
const MOST_PLANS: usize = 1024;

/// The type of a matrix's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    F32,
    Bf16,
}

impl Element {
    /// That of weights which the library can read as they are.
    pub fn of(format: Format) -> Option<Self> {
        match format {
            Format::F32 => Some(Self::F32),
            Format::Bf16 => Some(Self::Bf16),
            _ => None,
        }
    }

    fn data_type(self) -> sys::cudaDataType {
        match self {
            Self::F32 => sys::cudaDataType::CUDA_R_32F,
            Self::Bf16 => sys::cudaDataType::CUDA_R_16BF,
        }
    }
}

/// Rows of values in the device's memory.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub address: Address,
    pub element: Element,
    /// The values from one row to the next.
    pub stride: usize,
}

impl Operand {
    pub fn f32(address: Address, stride: usize) -> Self {
        Self { address, element: Element::F32, stride }
    }

    pub fn bf16(address: Address, stride: usize) -> Self {
        Self { address, element: Element::Bf16, stride }
    }

    /// The same from a row and a column on.
    pub fn at(self, row: usize, column: usize) -> Self {
        Self { address: self.address + self.bytes(row * self.stride + column), ..self }
    }

    /// Whether every row starts at a multiple of 16 bytes.
    pub fn is_aligned(self) -> bool {
        self.alignment() == BEST_ALIGNMENT
    }

    fn bytes(self, values: usize) -> u64 {
        values as u64 * if self.element == Element::F32 { 4 } else { 2 }
    }

    /// What the start of every row is a multiple of.
    fn alignment(self) -> u32 {
        1 << (self.address | self.bytes(self.stride) | u64::from(BEST_ALIGNMENT)).trailing_zeros()
    }
}

/// `output[t] = alpha · weights · input[t] + beta · output[t] + bias`
#[derive(Clone, Copy, Debug)]
pub struct Product {
    /// `[T, rows, columns]`
    pub shape: [usize; 3],
    /// `[T, columns]`, of the same type as the weights.
    pub input: Operand,
    /// `[rows, columns]`
    pub weights: Operand,
    /// `[T, rows]`, in BF16 only if the others are.
    pub output: Operand,
    pub alpha: f32,
    /// If it is 0, the output is not read.
    pub beta: f32,
    /// `rows` values of the output's type.
    pub bias: Option<Address>,
}

impl Product {
    /// One that stores its sums.
    pub fn new(shape: [usize; 3], input: Operand, weights: Operand, output: Operand) -> Self {
        Self { shape, input, weights, output, alpha: 1.0, beta: 0.0, bias: None }
    }

    fn kind(&self) -> Kind {
        let mut operands =
            [self.weights, self.input, self.output].map(|each| (each.element, each.stride, each.alignment()));
        // The library takes the bias to be aligned like the output.
        operands[2].2 = operands[2].2.min(Operand::f32(self.bias.unwrap_or(0), 0).alignment());
        Kind { shape: self.shape, operands, is_biased: self.bias.is_some() }
    }
}

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Kind {
    shape: [usize; 3],
    /// The type, stride and alignment of the weights, the input and the output.
    operands: [(Element, usize, u32); 3],
    is_biased: bool,
}

fn check(status: cublasStatus_t) -> Result<()> {
    match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        _ => Err(Error::Failed(format!("cuBLASLt answered {status:?}"))),
    }
}

/// One of the library's objects, with the function that destroys it.
struct Object<T>(*mut T, unsafe fn(*mut T) -> cublasStatus_t);

// SAFETY: the library's objects may be used from any thread.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    fn new(
        create: impl FnOnce(&mut *mut T) -> cublasStatus_t,
        destroy: unsafe fn(*mut T) -> cublasStatus_t,
    ) -> Result<Self> {
        let mut handle = ptr::null_mut();
        check(create(&mut handle)).map(|()| Self(handle, destroy))
    }

    /// Sets an attribute, through the function for this kind of object.
    fn set<Name, Value>(
        &self,
        setter: unsafe fn(*mut T, Name, *const c_void, usize) -> cublasStatus_t,
        name: Name,
        value: Value,
    ) -> Result<()> {
        // SAFETY: the object lives, and the call copies as many bytes as it is told, or refuses that size.
        check(unsafe { setter(self.0, name, ptr::from_ref(&value).cast(), size_of::<Value>()) })
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        let _ = unsafe { self.1(self.0) };
    }
}

/// How products of one kind are computed. The library's matrices lie by columns, so it sees `weightsᵀ · input`.
struct Plan {
    description: Object<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Object<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Plan {
    fn new(library: sys::cublasLtHandle_t, kind: Kind) -> Result<Self> {
        const TRANSPOSED: u32 = 1;
        let [inputs, rows, columns] = kind.shape.map(|size| size as u64);
        let layout = |index: usize, length, count| {
            let (element, stride, _) = kind.operands[index];
            // SAFETY: the call writes one handle.
            let create = |layout: &mut _| unsafe {
                sys::cublasLtMatrixLayoutCreate(layout, element.data_type(), length, count, stride as i64)
            };
            Object::new(create, sys::cublasLtMatrixLayoutDestroy)
        };
        let layouts = [layout(0, columns, rows)?, layout(1, columns, inputs)?, layout(2, rows, inputs)?];

        let sums = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        // SAFETY: the call writes one handle.
        let create = |handle: &mut _| unsafe { sys::cublasLtMatmulDescCreate(handle, sums, Element::F32.data_type()) };
        let description = Object::new(create, sys::cublasLtMatmulDescDestroy)?;
        description.set(sys::cublasLtMatmulDescSetAttribute, Setting::CUBLASLT_MATMUL_DESC_TRANSA, TRANSPOSED)?;
        if kind.is_biased {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
            description.set(sys::cublasLtMatmulDescSetAttribute, Setting::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
        }

        let (wishes, [a, b, c]) = (Self::wishes(kind)?, layouts.each_ref().map(|layout| layout.0));
        // SAFETY: zeros are a valid suggestion, all objects live, and the call writes one suggestion and a count.
        let (status, best, count) = unsafe {
            let (mut best, mut count) = (std::mem::zeroed::<sys::cublasLtMatmulHeuristicResult_t>(), 0);
            let suggest = sys::cublasLtMatmulAlgoGetHeuristic;
            (suggest(library, description.0, a, b, c, c, wishes.0, 1, &mut best, &mut count), best, count)
        };
        if count == 0 {
            return Err(Error::Unsupported(format!("cuBLASLt has no kernel for {kind:?} ({status:?})")));
        }
        check(status).map(|()| Self { description, layouts, algorithm: best.algo })
    }

    fn wishes(kind: Kind) -> Result<Object<sys::cublasLtMatmulPreferenceOpaque_t>> {
        // SAFETY: the call writes one handle.
        let create = |handle: &mut _| unsafe { sys::cublasLtMatmulPreferenceCreate(handle) };
        let (wishes, setter) =
            (Object::new(create, sys::cublasLtMatmulPreferenceDestroy)?, sys::cublasLtMatmulPreferenceSetAttribute);
        wishes.set(setter, Wish::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        let [weights, input, output] = kind.operands.map(|(.., alignment)| alignment);
        // The parts of a split sum must meet in f32.
        let reduction = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        for (name, value) in [
            (Wish::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, weights),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, input),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, output),
            (Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, output),
        ] {
            wishes.set(setter, name, value)?;
        }
        Ok(wishes)
    }
}

/// The library, which is started by the first product.
pub struct Blas {
    plans: HashMap<Kind, Plan>,
    workspace: Address,
    library: Object<sys::cublasLtContext>,
}

impl Cuda {
    /// The first matrix of a stack in BF16 or F32, for the next kernel.
    pub(crate) fn operand(&mut self, weights: Weights) -> Result<Operand> {
        let element = Element::of(weights.format).expect("the caller has checked the format");
        self.settle()?;
        Ok(Operand { address: self.stacks.acquire(weights, &self.stream)?.start, element, stride: weights.columns })
    }

    /// Launches a product.
    pub(crate) fn multiply(&mut self, product: Product) -> Result<()> {
        if product.shape.contains(&0) {
            return Ok(());
        }
        self.settle()?;
        let Blas { plans, workspace, library } = match &mut self.blas {
            Some(blas) => blas,
            none => none.insert(Blas {
                plans: HashMap::new(),
                // SAFETY: the call writes one handle.
                library: Object::new(|handle| unsafe { sys::cublasLtCreate(handle) }, sys::cublasLtDestroy)?,
                workspace: self.context.allocate(WORKSPACE_BYTES, &self.stream)?,
            }),
        };
        let kind = product.kind();
        if !plans.contains_key(&kind) {
            if plans.len() == MOST_PLANS {
                plans.clear();
            }
            plans.insert(kind, Plan::new(library.0, kind)?);
        }
        let Plan { description, layouts: [weights, input, output], algorithm } = &plans[&kind];
        if let Some(bias) = product.bias {
            description.set(sys::cublasLtMatmulDescSetAttribute, Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
        }
        self.counters.launches += 1;
        // SAFETY: all objects live, the two factors are read at once, and a wrong address is an error of the device's.
        check(unsafe {
            sys::cublasLtMatmul(
                library.0,
                description.0,
                ptr::from_ref(&product.alpha).cast(),
                product.weights.address as *const c_void,
                weights.0,
                product.input.address as *const c_void,
                input.0,
                ptr::from_ref(&product.beta).cast(),
                product.output.address as *const c_void,
                output.0,
                product.output.address as *mut c_void,
                output.0,
                algorithm,
                *workspace as *mut c_void,
                WORKSPACE_BYTES,
                self.stream.0.cast(),
            )
        })
    }
}
