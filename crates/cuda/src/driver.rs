//! The few parts of the driver's API that are used, each behind a safe type.

use std::collections::HashSet;
use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use dipper_ops::{DeviceMemory, Error, Result};

use crate::libraries;

/// A place in the device's memory.
pub type Address = sys::CUdeviceptr;

/// The driver's version, as it counts them, from which on it has all that is used.
const OLDEST_DRIVER: i32 = 12_000;

/// Turns a call's status into a result.
pub fn check(status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(Error::Failed(describe(status))) }
}

fn describe(status: CUresult) -> String {
    let mut text = ptr::null();
    // SAFETY: the driver sets `text` to a static string, or leaves it null.
    let text = unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
    };
    format!("{} ({})", text.unwrap_or("an unknown error".into()), status as u32)
}

/// Calls a function that returns its result through a pointer.
pub fn fetch<T>(mut result: T, call: impl FnOnce(&mut T) -> CUresult) -> Result<T> {
    check(call(&mut result)).map(|()| result)
}

/// The first device's primary context, and the memory that was taken in it.
pub struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    /// The newest CUDA that the driver serves, as 1000 × major + 10 × minor.
    pub version: i32,
    allocations: HashSet<Address>,
}

// SAFETY: a context may be used from any thread that has entered it.
unsafe impl Send for Context {}

impl Context {
    pub fn open() -> Result<Self> {
        libraries::load_driver()?;
        let unavailable = |reason: String| Error::Unavailable(format!("CUDA cannot start: {reason}"));
        // SAFETY: the driver is loaded, and each call writes only the result that it is given.
        unsafe {
            let version = fetch(0, |version| sys::cuDriverGetVersion(version))?;
            if version < OLDEST_DRIVER {
                return Err(unavailable(format!(
                    "NVIDIA's driver is older than CUDA 12; {}",
                    libraries::DRIVER_REMEDY
                )));
            }
            let open = || {
                check(sys::cuInit(0))?;
                let device = fetch(0, |device| sys::cuDeviceGet(device, 0))?;
                Ok((device, fetch(ptr::null_mut(), |handle| sys::cuDevicePrimaryCtxRetain(handle, device))?))
            };
            let (device, handle) = open().map_err(|error| match error {
                Error::Failed(reason) => unavailable(format!("{reason}; see what `nvidia-smi` says")),
                other => other,
            })?;
            let context = Self { device, handle, version, allocations: HashSet::new() };
            context.enter().map(|()| context)
        }
    }

    /// Makes it the calling thread's.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        check(unsafe { sys::cuCtxSetCurrent(self.handle) })
    }

    fn attribute(&self, attribute: Attribute) -> Result<usize> {
        // SAFETY: the call writes one integer.
        fetch(0, |value| unsafe { sys::cuDeviceGetAttribute(value, attribute, self.device) })
            .map(|value| value as usize)
    }

    pub fn name(&self) -> Result<String> {
        // SAFETY: the call writes at most as many bytes as it is told.
        let name =
            fetch([0u8; 256], |name| unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device) })?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The compute capability, such as 86.
    pub fn capability(&self) -> Result<u32> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok((10 * major + self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32)
    }

    pub fn multiprocessors(&self) -> Result<usize> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// The most shared memory that a block may ask for.
    pub fn shared_bytes(&self) -> Result<usize> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    }

    pub fn memory(&self) -> Result<DeviceMemory> {
        // SAFETY: the call writes two sizes.
        let [free, installed] = fetch([0; 2], |[free, installed]| unsafe { sys::cuMemGetInfo_v2(free, installed) })?;
        Ok(DeviceMemory { installed: installed as u64, free: free as u64 })
    }

    /// Takes memory, which is there for the work that `stream` gets from now on. If there is none, it waits for what
    /// was freed to come back.
    pub fn allocate(&mut self, bytes: usize, stream: &Stream) -> Result<Address> {
        let mut address = 0;
        // SAFETY: the call writes one address.
        let mut attempt = || unsafe { sys::cuMemAllocAsync(&mut address, bytes.max(1), stream.0) };
        let mut status = attempt();
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            stream.synchronise()?;
            status = attempt();
        }
        if matches!(status, CUresult::CUDA_ERROR_OUT_OF_MEMORY | CUresult::CUDA_ERROR_INVALID_VALUE) {
            return Err(Error::OutOfMemory { memory: "GPU", bytes });
        }
        check(status)?;
        self.allocations.insert(address);
        Ok(address)
    }

    /// Gives memory back once the work that `stream` has is done. A device that fails here fails the next call too.
    pub fn free(&mut self, address: Address, stream: &Stream) {
        if self.allocations.remove(&address) {
            // SAFETY: the address was allocated here, and is freed once.
            let _ = unsafe { sys::cuMemFreeAsync(address, stream.0) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: each address is still allocated, and the context was retained once. Other back ends may share it.
        unsafe {
            self.allocations.drain().for_each(|address| _ = sys::cuMemFree_v2(address));
            let _ = sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

/// A queue of work. The calling thread must have entered the context, here and for events.
pub struct Stream(pub sys::CUstream);

// SAFETY: a stream may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new() -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes one handle.
        fetch(ptr::null_mut(), |stream| unsafe { sys::cuStreamCreate(stream, flags) }).map(Self)
    }

    /// Waits for all its work.
    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the stream lives.
        check(unsafe { sys::cuStreamSynchronize(self.0) })
    }

    /// Holds later work back until `event` has happened.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: both live.
        check(unsafe { sys::cuStreamWaitEvent(self.0, event.0, 0) })
    }

    /// Sets bytes to zero.
    pub fn clear(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved, and a wrong address is an error of the device's.
        check(unsafe { sys::cuMemsetD8Async(address, 0, bytes, self.0) })
    }

    /// Copies to the device.
    ///
    /// # Safety
    ///
    /// Pinned bytes must live, unchanged, until the stream has copied them. Others are taken before this returns.
    pub unsafe fn upload(&self, target: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller keeps the bytes for as long as they are needed.
        check(unsafe { sys::cuMemcpyHtoDAsync_v2(target, bytes.as_ptr().cast(), bytes.len(), self.0) })
    }

    /// Waits for all its work, and copies to the host.
    pub fn download(&self, source: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes stay borrowed until the stream is done.
        let status = unsafe { sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), source, bytes.len(), self.0) };
        self.synchronise().and(check(status))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver lets its work finish.
        let _ = unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
}

/// A point in a stream's work.
pub struct Event(sys::CUevent);

// SAFETY: an event may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: the driver's calls may be made from several threads at once.
unsafe impl Sync for Event {}

impl Event {
    /// The end of the work that `stream` has now. One that is `timed` costs more.
    pub fn after(stream: &Stream, timed: bool) -> Result<Self> {
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        // SAFETY: the call writes one handle.
        let event = fetch(ptr::null_mut(), |event| unsafe { sys::cuEventCreate(event, flags) }).map(Self)?;
        // SAFETY: both live.
        check(unsafe { sys::cuEventRecord(event.0, stream.0) }).map(|()| event)
    }

    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event lives.
        match unsafe { sys::cuEventQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status).map(|()| true),
        }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event lives.
        check(unsafe { sys::cuEventSynchronize(self.0) })
    }

    /// The seconds from an earlier event to this one. Both must be timed, and have happened.
    pub fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        type Call = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        // SAFETY: that is the function's type. `cudarc` binds only its successor, which drivers before 12.8 lack.
        let call = unsafe { sys::culib().get::<Call>(b"cuEventElapsedTime") }
            .map_err(|error| Error::Failed(error.to_string()))?;
        // SAFETY: both events live, and the call writes one number.
        fetch(0.0, |milliseconds| unsafe { call(milliseconds, earlier.0, self.0) })
            .map(|milliseconds| f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver keeps it for as long as a stream waits for it.
        let _ = unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

/// Host memory that the device's copy engines can read.
pub struct Pinned(pub bytes::Bytes);

impl Pinned {
    /// Locks the pages of `memory`, if the driver will.
    pub fn new(memory: &bytes::Bytes) -> Option<Self> {
        // SAFETY: the memory is kept until it is unregistered, and the device only reads it.
        let status = unsafe { sys::cuMemHostRegister_v2(memory.as_ptr().cast::<c_void>().cast_mut(), memory.len(), 0) };
        (status == CUresult::CUDA_SUCCESS).then(|| Self(memory.clone()))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it was registered by this address.
        let _ = unsafe { sys::cuMemHostUnregister(self.0.as_ptr().cast::<c_void>().cast_mut()) };
    }
}
