//! CUDA, on the stand-in driver or, with `ARROW_DEVICE_GPU=1`, on a real one.
//!
//! Tests in `counted` and `deferred` need the stand-in, and those named `managed` or `two_devices` need that.
#![cfg(all(feature = "cuda", target_os = "linux"))]

mod arrays;
mod columns;
#[path = "../common/mod.rs"]
mod common;
mod counted;
mod deferred;
mod kernels;
mod loading;
mod malformed;
mod ordering;
mod owners;
#[path = "../stand_in/mod.rs"]
mod stand_in;
mod transfers;
mod typed;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow_device::{DType, Device, Error, Options, Tensor, cuda};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result, sys};

const GPU: Device = Device::Cuda(0);

/// One test's turn at the driver. On the stand-in, it ends by checking for leaks and misuse.
struct Driver {
    context: Arc<CudaContext>,
    /// On a real GPU, something for streams to be busy with.
    ballast: Option<CudaSlice<u8>>,
    /// cudarc waits for the whole context when it makes its only stream, which would hide faults.
    _first_stream: Arc<CudaStream>,
    _turn: MutexGuard<'static, ()>,
}

fn is_real() -> bool {
    std::env::var_os("ARROW_DEVICE_GPU").is_some()
}

fn driver() -> Driver {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if is_real() {
        assert!(
            stand_in::loaded().is_none(),
            "ARROW_DEVICE_GPU is set and the driver is the stand-in"
        );
    } else {
        stand_in::set(c"fail", -1);
    }
    // Without them, every comparison would be of the host with itself.
    arrow_device::load_cuda_kernels(0).unwrap();
    let context = cuda::context(0).unwrap();
    let ballast = is_real().then(|| context.default_stream().alloc_zeros(1 << 30).unwrap());
    context.synchronize().unwrap();
    Driver { _first_stream: context.new_stream().unwrap(), context, ballast, _turn }
}

impl Driver {
    /// A stream whose next work will not run for a while. The stand-in's never runs by itself.
    fn busy_stream(&self) -> Arc<CudaStream> {
        self.stream_behind(100)
    }

    /// The same, behind the clearing of this many GiB.
    fn stream_behind(&self, gibibytes: usize) -> Arc<CudaStream> {
        let stream = self.context.new_stream().unwrap();
        if let Some(ballast) = &self.ballast {
            let address = ballast.device_ptr(ballast.stream()).0;
            for _ in 0..gibibytes {
                // SAFETY: the ballast outlives the work, and nothing reads it.
                unsafe { result::memset_d8_async(address, 0, ballast.len(), stream.cu_stream()) }
                    .unwrap();
            }
        }
        stream
    }

    /// `tensor` on the GPU, with the upload still queued.
    fn queued_upload(&self, tensor: &Tensor) -> Tensor {
        tensor.to_device_with(GPU, &Options::new().stream(self.busy_stream())).unwrap()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        arrow_device::release_cuda_staging();
        if std::thread::panicking() {
            // After a kernel's error every call fails, and a second panic would abort.
        } else if is_real() {
            self.context.synchronize().unwrap();
        } else {
            assert_eq!([c"violations", c"allocations", c"events"].map(stand_in::count), [0; 3]);
        }
    }
}

/// A consumer that is not ours: it queues a read of `len` integers on its own stream.
struct Reading {
    stream: Arc<CudaStream>,
    values: cudarc::driver::PinnedHostSlice<i32>,
}

impl Reading {
    fn queue(stream: &Arc<CudaStream>, address: *const std::ffi::c_void, len: usize) -> Self {
        stream.context().bind_to_thread().unwrap();
        // SAFETY: the values are read only after the copy has filled them.
        unsafe {
            let mut values = stream.context().alloc_pinned_with_flags::<i32>(len, 0).unwrap();
            sys::cuMemcpyAsync(
                values.as_mut_ptr().unwrap() as u64,
                address as u64,
                len * 4,
                stream.cu_stream(),
            )
            .result()
            .unwrap();
            Self { stream: stream.clone(), values }
        }
    }

    fn finish(self) -> Vec<i32> {
        self.stream.synchronize().unwrap();
        self.values.as_slice().unwrap().to_vec()
    }
}

fn download(tensor: &Tensor) -> Vec<i32> {
    tensor.to_device(Device::Cpu).unwrap().to_vec().unwrap()
}

/// The type, shape and bytes of a result on `device`, or the text of its error.
fn outcome(
    result: Result<Tensor, Error>,
    device: Device,
) -> Result<(DType, Vec<usize>, Vec<u8>), String> {
    let tensor = result.map_err(|error| error.to_string())?;
    assert_eq!(tensor.device(), device);
    let bytes = tensor.to_device(Device::Cpu).unwrap().contiguous().unwrap().into_buffer().unwrap();
    Ok((tensor.dtype(), tensor.shape().to_vec(), bytes.to_vec::<u8>().unwrap()))
}

/// The bytes that `body` downloads. A real driver does not tell, so there it is 0.
fn downloads<R>(body: impl FnOnce() -> R) -> (u64, R) {
    if is_real() { (0, body()) } else { stand_in::during(c"downloaded", body) }
}

/// Writes to device memory as another library would, behind our back.
fn overwrite(address: *const std::ffi::c_void, bytes: &[u8]) {
    let (context, stream) = (cuda::context(0).unwrap(), std::ptr::null_mut());
    context.synchronize().unwrap();
    // SAFETY: the caller has these bytes there, and the copy has ended when this returns.
    unsafe { result::memcpy_htod_async(address as u64, bytes, stream) }.unwrap();
    context.synchronize().unwrap();
}

fn data(dlpack: &dlpark::versioned::Dlpack) -> *const std::ffi::c_void {
    // SAFETY: the version is the current one.
    unsafe { dlpack.tensor() }.data
}
