//! The functions of NVRTC and cuBLASLt that are used, with `cudarc`'s types. All are looked up when a library is chosen.

#![allow(non_snake_case, clippy::too_many_arguments)]

/// Declares a table of functions, and for each a function of the same name that calls the chosen library's. Those
/// after `probes` are only for choosing it.
macro_rules! bind {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)* probes { $($probe:ident: $signature:ty,)* }) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($kind),*) -> $result,)*
            $(pub $probe: $signature,)*
            _library: libloading::Library,
        }

        /// Set before a device opens.
        pub static FUNCTIONS: std::sync::OnceLock<Functions> = std::sync::OnceLock::new();

        impl Functions {
            pub fn bind(library: libloading::Library) -> Result<Self, String> {
                // SAFETY: the types are those of NVIDIA's headers, and the library is kept beside its functions.
                unsafe {
                    Ok(Self {
                        $($name: super::function(&library, stringify!($name))?,)*
                        $($probe: super::function(&library, stringify!($probe))?,)*
                        _library: library,
                    })
                }
            }
        }

        $(pub unsafe fn $name($($argument: $kind),*) -> $result {
            // SAFETY: the caller keeps the function's own rules.
            unsafe { (FUNCTIONS.get().expect("a device is open").$name)($($argument),*) }
        })*
    };
}

/// # Safety
///
/// `T` must be the function's type, and the library must outlive the result.
unsafe fn function<T: Copy>(library: &libloading::Library, name: &str) -> Result<T, String> {
    // SAFETY: the caller vouches for both.
    unsafe { library.get::<T>(name) }.map(|symbol| *symbol).map_err(|_| format!("lacks the function {name}"))
}

pub mod nvrtc {
    use std::ffi::{c_char, c_int};

    pub use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

    type Text = *const c_char;

    bind! {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> nvrtcResult;
        fn nvrtcCreateProgram(
            program: *mut nvrtcProgram, source: Text, name: Text, count: c_int, headers: *const Text, names: *const Text
        ) -> nvrtcResult;
        fn nvrtcDestroyProgram(program: *mut nvrtcProgram) -> nvrtcResult;
        fn nvrtcCompileProgram(program: nvrtcProgram, count: c_int, options: *const Text) -> nvrtcResult;
        fn nvrtcGetProgramLogSize(program: nvrtcProgram, size: *mut usize) -> nvrtcResult;
        fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char) -> nvrtcResult;
        fn nvrtcGetCUBINSize(program: nvrtcProgram, size: *mut usize) -> nvrtcResult;
        fn nvrtcGetCUBIN(program: nvrtcProgram, code: *mut c_char) -> nvrtcResult;
        probes {
            nvrtcGetNumSupportedArchs: unsafe extern "C" fn(*mut c_int) -> nvrtcResult,
            nvrtcGetSupportedArchs: unsafe extern "C" fn(*mut c_int) -> nvrtcResult,
        }
    }
}

pub mod cublaslt {
    use std::ffi::{c_int, c_void};

    pub use cudarc::cublaslt::sys::{
        cublasComputeType_t, cublasLtContext, cublasLtEpilogue_t, cublasLtHandle_t, cublasLtMatmulAlgo_t,
        cublasLtMatmulDescAttributes_t, cublasLtMatmulDescOpaque_t, cublasLtMatmulHeuristicResult_t,
        cublasLtMatmulPreferenceAttributes_t, cublasLtMatmulPreferenceOpaque_t, cublasLtMatrixLayoutOpaque_t,
        cublasLtReductionScheme_t, cublasStatus_t, cudaDataType, cudaStream_t,
    };

    type Description = *mut cublasLtMatmulDescOpaque_t;
    type Layout = *mut cublasLtMatrixLayoutOpaque_t;
    type Preference = *mut cublasLtMatmulPreferenceOpaque_t;

    bind! {
        fn cublasLtCreate(library: *mut cublasLtHandle_t) -> cublasStatus_t;
        fn cublasLtDestroy(library: cublasLtHandle_t) -> cublasStatus_t;
        fn cublasLtMatrixLayoutCreate(
            layout: *mut Layout, values: cudaDataType, rows: u64, columns: u64, stride: i64
        ) -> cublasStatus_t;
        fn cublasLtMatrixLayoutDestroy(layout: Layout) -> cublasStatus_t;
        fn cublasLtMatmulDescCreate(
            description: *mut Description, sums: cublasComputeType_t, factors: cudaDataType
        ) -> cublasStatus_t;
        fn cublasLtMatmulDescSetAttribute(
            description: Description, name: cublasLtMatmulDescAttributes_t, value: *const c_void, bytes: usize
        ) -> cublasStatus_t;
        fn cublasLtMatmulDescDestroy(description: Description) -> cublasStatus_t;
        fn cublasLtMatmulPreferenceCreate(preference: *mut Preference) -> cublasStatus_t;
        fn cublasLtMatmulPreferenceSetAttribute(
            preference: Preference, name: cublasLtMatmulPreferenceAttributes_t, value: *const c_void, bytes: usize
        ) -> cublasStatus_t;
        fn cublasLtMatmulPreferenceDestroy(preference: Preference) -> cublasStatus_t;
        fn cublasLtMatmulAlgoGetHeuristic(
            library: cublasLtHandle_t, description: Description, a: Layout, b: Layout, c: Layout, d: Layout,
            preference: Preference, wanted: c_int, results: *mut cublasLtMatmulHeuristicResult_t, count: *mut c_int
        ) -> cublasStatus_t;
        fn cublasLtMatmul(
            library: cublasLtHandle_t, description: Description,
            alpha: *const c_void, a: *const c_void, a_layout: Layout, b: *const c_void, b_layout: Layout,
            beta: *const c_void, c: *const c_void, c_layout: Layout, d: *mut c_void, d_layout: Layout,
            algorithm: *const cublasLtMatmulAlgo_t, workspace: *mut c_void, workspace_bytes: usize, stream: cudaStream_t
        ) -> cublasStatus_t;
        probes {
            cublasLtGetVersion: unsafe extern "C" fn() -> usize,
        }
    }
}
