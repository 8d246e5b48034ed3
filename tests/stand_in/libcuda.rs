//! A stand-in for NVIDIA's driver library, which `build` makes.
//!
//! It checks ownership and ordering under the least forgiving schedule, and says nothing of speed:
//! - Device addresses fault when the host reads them.
//! - A stream runs only as far as something waits for it, so a missing wait reads poison.
//! - Freeing waits for nothing. Work that then touches the memory counts as a violation.
//! - So does what a driver refuses: a wrong context, free, flag, launch size or argument.
//! - Kernels run from the PTX that is shipped, as `machine.cpp` explains.
//! - While a graph is captured, a call that would invalidate that is a violation.
//! - Calls and live objects are counted, and any call can be made to fail.
#![allow(
    non_snake_case,
    unexpected_cfgs,
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks,
    missing_docs
)]
#![allow(unsafe_op_in_unsafe_fn, reason = "every function trusts its caller, as the driver does")]

mod device;
mod warps;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};

use device::{Devices, Kind, Side, Stream, Work, context};

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const STUB_LIBRARY: u32 = 34;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const INVALID_CONTEXT: u32 = 201;
const UNSUPPORTED_PTX_VERSION: u32 = 222;
const INVALID_HANDLE: u32 = 400;
const NOT_FOUND: u32 = 500;
const NOT_READY: u32 = 600;
const CAPTURE_UNSUPPORTED: u32 = 900;
const UNKNOWN: u32 = 999;
/// `INVALID_VALUE` to the caller, who could not have known better.
const UNLUCKY: u32 = u32::MAX;

const RELAXED: i32 = 2;

type Outcome<T = ()> = Result<T, u32>;

unsafe extern "C" {
    fn pthread_mutex_lock(mutex: *mut [u64; 8]) -> i32;
    fn pthread_mutex_unlock(mutex: *mut [u64; 8]) -> i32;
    fn find_kernel(name: *const c_char, size: usize, threads: u32) -> i32;
}

#[derive(Default)]
struct Driver {
    gpus: Devices,
    /// How many there are. Below 0, this is a toolkit's stub.
    devices: i32,
    /// Each one's context and PTX.
    modules: BTreeMap<usize, (usize, String)>,
    /// Each one's context, name, and the size that the PTX gives its argument.
    functions: BTreeMap<usize, (usize, CString, usize)>,
    next_handle: usize,
    calls: BTreeMap<String, u64>,
    fail_in: Option<u64>,
    /// While a test makes calls of its own, none fails or counts towards that.
    is_paused: bool,
    cannot_wait: bool,
    /// Asked during each wait whether the caller holds a lock, which is a violation.
    holds_lock: Option<extern "C" fn() -> i32>,
    /// Whether some thread is capturing a graph, in the global mode.
    is_capturing: bool,
    /// A bit for each device that has been opened.
    active: i32,
    attribute: i32,
    /// That of the latest launch.
    last_stream: usize,
}

/// Under the C library's mutex, because ThreadSanitizer cannot see Rust's in a library built without it.
fn locked<R>(body: impl FnOnce(&mut Driver) -> R) -> R {
    static mut MUTEX: [u64; 8] = [0; 8];
    static mut DRIVER: Option<Driver> = None;
    let new = || Driver { devices: 2, next_handle: 0x1000, attribute: 1, ..Driver::default() };
    let driver = &raw mut DRIVER;
    unsafe {
        pthread_mutex_lock(&raw mut MUTEX);
        let result = body((*driver).get_or_insert_with(new));
        pthread_mutex_unlock(&raw mut MUTEX);
        result
    }
}

thread_local! {
    /// A context's handle is its device's ordinal plus one.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static CAPTURE_MODE: Cell<i32> = const { Cell::new(0) };
}

fn require(condition: bool) -> Outcome {
    condition.then_some(()).ok_or(INVALID_VALUE)
}

impl Driver {
    fn handle(&mut self) -> usize {
        self.next_handle += 16;
        self.next_handle
    }

    fn call(&mut self, name: &'static str, body: impl FnOnce(&mut Self) -> Outcome) -> u32 {
        *self.calls.entry(name.into()).or_default() += 1;
        let mut fail = self.cannot_wait && name.ends_with("Synchronize");
        if !self.is_paused {
            fail |= self.fail_in == Some(0);
            self.fail_in = self.fail_in.and_then(|calls| calls.checked_sub(1));
        }
        if fail {
            return if name.contains("Alloc") { OUT_OF_MEMORY } else { UNKNOWN };
        }
        if name.ends_with("Synchronize") && self.holds_lock.is_some_and(|holds| holds() != 0) {
            eprintln!("stand-in driver: {name} was called with the lock held");
            self.gpus.violations += 1;
        }
        // What concerns the whole context concerns the capturing stream, so no mode allows it.
        let is_unsafe =
            ["Alloc", "Free", "Synchronize", "Query"].iter().any(|word| name.contains(word));
        let breaks_capture = self.is_capturing
            && (matches!(name, "cuCtxRecordEvent" | "cuCtxSynchronize")
                || (is_unsafe && CAPTURE_MODE.get() != RELAXED));
        let status =
            if breaks_capture { CAPTURE_UNSUPPORTED } else { body(self).err().unwrap_or(0) };
        if matches!(
            status,
            INVALID_VALUE | INVALID_CONTEXT | INVALID_HANDLE | NOT_FOUND | CAPTURE_UNSUPPORTED
        ) {
            eprintln!("stand-in driver: {name} was misused ({status})");
            self.gpus.violations += 1;
        }
        if status == UNLUCKY { INVALID_VALUE } else { status }
    }

    unsafe fn launch(
        &mut self,
        function: usize,
        [blocks, threads]: [[u32; 3]; 2],
        stream: usize,
        extra: *const [usize; 5],
    ) -> Outcome {
        let (own, name, size) = self.functions.get(&function).ok_or(INVALID_HANDLE)?;
        (*own == context()?).then_some(()).ok_or(INVALID_CONTEXT)?;
        require(
            (1..1 << 31).contains(&blocks[0])
                && [blocks[1], blocks[2], threads[1], threads[2]] == [1; 4],
        )?;
        let &[1, argument, 2, given, 0] = extra.as_ref().ok_or(INVALID_VALUE)? else {
            return Err(INVALID_VALUE);
        };
        let kernel = find_kernel(name.as_ptr(), *size, threads[0]);
        require(kernel >= 0 && *(given as *const usize) == *size)?;
        let argument =
            (0..size / 8).map(|word| (argument as *const u64).add(word).read_unaligned()).collect();
        *self.calls.entry(String::from("kernel ") + &name.to_string_lossy()).or_default() += 1;
        self.last_stream = stream;
        self.gpus.push(stream, Work::Kernel { kernel, argument, blocks: blocks[0] })
    }
}

/// The bytes that a kernel of this PTX takes.
fn argument_size(ptx: &str, name: &str) -> Option<usize> {
    let (_, entry) = ptx.split_once(&format!(".entry {name}("))?;
    entry.split_once('[')?.1.split_once(']')?.0.parse().ok()
}

macro_rules! driver {
    ($d:ident, $g:ident; $($(#[$cfg:meta])? $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        $(#[$cfg])?
        #[unsafe(no_mangle)]
        #[allow(unused_variables)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            locked(|driver| driver.call(stringify!($name), |$d| {
                let $g = &mut $d.gpus;
                $body;
                Ok(())
            }))
        }
    )*};
}

fn here() -> Outcome<Side> {
    context().map(Side::Device)
}

driver! { d, g;
    cuInit(flags: u32) {
        require(flags == 0)?;
        (d.devices > 0).then_some(()).ok_or(if d.devices < 0 { STUB_LIBRARY } else { NO_DEVICE })?;
    }
    cuGetErrorString(code: u32, out: *mut *const c_char) { *out = c"an error of the stand-in".as_ptr() }
    cuDriverGetVersion(out: *mut i32) { *out = if cfg!(old_driver) { 11080 } else { 12050 } }
    cuDeviceGetName(out: *mut c_char, len: i32, device: i32) { out.copy_from(c"the stand-in".as_ptr(), 13) }
    cuDeviceGetCount(out: *mut i32) { *out = d.devices }
    cuDeviceGet(out: *mut i32, ordinal: i32) { *out = (0..d.devices).find(|&device| device == ordinal).ok_or(INVALID_DEVICE)? }
    cuDeviceGetAttribute(out: *mut i32, attribute: u32, device: i32) { *out = d.attribute }
    cuDevicePrimaryCtxRetain(out: *mut usize, device: i32) { (*out, d.active) = (device as usize + 1, d.active | 1 << device) }
    cuDevicePrimaryCtxGetState(device: i32, flags: *mut u32, out: *mut i32) { *out = d.active >> device & 1 }
    cuDevicePrimaryCtxRelease_v2(device: i32) {}
    cuCtxDestroy_v2(context: usize) {}
    cuCtxGetCurrent(out: *mut usize) { *out = CURRENT.get() }
    cuCtxSetCurrent(context: usize) { CURRENT.set(context) }
    cuCtxGetDevice(out: *mut i32) { *out = context()? as i32 - 1 }
    cuCtxSynchronize() { g.run_all(Some(context()?)) }
    #[cfg(not(old_driver))]
    cuCtxRecordEvent(context: usize, event: usize) { g.record(event, context, g.ends(Some(context)))? }
    cuThreadExchangeStreamCaptureMode(mode: *mut i32) { *mode = CAPTURE_MODE.replace(*mode) }

    cuStreamCreate(out: *mut usize, flags: u32) {
        require(flags <= 1)?;
        let stream = Stream { context: context()?, ..Stream::default() };
        *out = d.handle();
        d.gpus.streams.insert(*out, stream);
    }
    // Its queued work stays, as the driver's would.
    cuStreamDestroy_v2(stream: usize) { g.stream(stream)? }
    cuStreamSynchronize(stream: usize) {
        let stream = g.stream(stream)?;
        g.run(g.end(stream));
    }
    // Unlike other work, this needs no particular context.
    cuStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        let (stream, points) = (g.stream(stream)?, g.event(event)?);
        require(flags == 0)?;
        g.streams.get_mut(&stream).unwrap().queue.extend(points.into_iter().map(Work::Wait));
    }

    cuEventCreate(out: *mut usize, flags: u32) {
        let context = require(flags <= 3).and(context())?;
        *out = d.handle();
        d.gpus.events.insert(*out, (context, Vec::new()));
    }
    cuEventRecord(event: usize, stream: usize) {
        let stream = g.stream(stream)?;
        g.record(event, g.streams[&stream].context, vec![g.end(stream)])?;
    }
    cuEventQuery(event: usize) { g.event(event)?.iter().all(|(stream, until)| g.streams[stream].done >= *until).then_some(()).ok_or(NOT_READY)? }
    cuEventSynchronize(event: usize) { g.event(event)?.into_iter().for_each(|point| g.run(point)) }
    cuEventElapsedTime(out: *mut f32, start: usize, end: usize) { *out = g.event(start).and(g.event(end)).map(|_| f32::NAN)? }
    cuEventDestroy_v2(event: usize) { g.events.remove(&event).ok_or(INVALID_HANDLE)? }

    cuMemAlloc_v2(out: *mut usize, len: usize) { g.allocate(out, len, Kind::Device)? }
    cuMemAllocAsync(out: *mut usize, len: usize, stream: usize) { g.allocate(out, len, Kind::Device)? }
    cuMemHostAlloc(out: *mut usize, len: usize, flags: u32) { require(flags <= 7).and_then(|()| g.allocate(out, len, Kind::Pinned))? }
    cuMemAllocManaged(out: *mut usize, len: usize, flags: u32) { require(matches!(flags, 1 | 2)).and_then(|()| g.allocate(out, len, Kind::Managed))? }
    cuMemFree_v2(address: usize) { g.free(address, false)? }
    cuMemFreeHost(address: usize) { g.free(address, true)? }
    // The earliest that it could happen: as soon as its own stream allows.
    cuMemFreeAsync(address: usize, stream: usize) {
        let stream = g.stream(stream)?;
        g.run(g.end(stream));
        g.free(address, false)?;
    }
    // The memory's type, whether it is managed, and its device.
    cuPointerGetAttribute(out: *mut u32, attribute: u32, address: usize) {
        let (_, memory) = g.find(address).ok_or(UNLUCKY)?;
        *out = match attribute {
            2 => if memory.kind == Kind::Pinned { 1 } else { 2 },
            8 => (memory.kind == Kind::Managed).into(),
            9 => memory.context as u32 - 1,
            _ => return Err(INVALID_VALUE),
        };
    }

    cuMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) {
        g.check(to, len, here()?)?;
        g.push(stream, Work::Write { to, bytes: vec![byte; len] })?;
    }
    cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) { g.copy(stream, (to, Side::Anywhere), (from, Side::Anywhere), len)? }
    cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) { g.copy(stream, (to, here()?), (from, Side::Host), len)? }
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) { g.copy(stream, (to, Side::Host), (from, here()?), len)? }
    cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) { g.copy(stream, (to, here()?), (from, here()?), len)? }
    cuMemcpyPeerAsync(to: usize, to_context: usize, from: usize, from_context: usize, len: usize, stream: usize) {
        g.copy(stream, (to, Side::Device(to_context)), (from, Side::Device(from_context)), len)?
    }
    // `CUDA_MEMCPY2D` as words: the device addresses, the pitches, and then the width and height. A driver
    // may refuse a pitch that it did not choose.
    cuMemcpy2DAsync_v2(copy: *const [usize; 16], stream: usize) {
        let [from, from_pitch, to, to_pitch, width, rows] = [4, 6, 11, 13, 14, 15].map(|word| (*copy)[word]);
        require(width <= from_pitch.min(to_pitch))?;
        from_pitch.is_multiple_of(16).then_some(()).ok_or(UNLUCKY)?;
        for row in 0..rows {
            g.copy(stream, (to + row * to_pitch, here()?), (from + row * from_pitch, here()?), width)?;
        }
    }

    // The only options are those for the log of errors.
    cuModuleLoadDataEx(out: *mut usize, text: *const c_char, count: u32, options: *const [u32; 2], values: *const [usize; 2]) {
        const LOG: &CStr = c"Unsupported .version 8.0";
        require(count == 2 && *options == [5, 6] && (*values)[1] > LOG.count_bytes())?;
        if cfg!(old_driver) {
            ((*values)[0] as *mut c_char).copy_from(LOG.as_ptr(), LOG.count_bytes() + 1);
        }
        let (context, ptx) = (context()?, CStr::from_ptr(text).to_string_lossy().into_owned());
        (ptx.contains("\n.version 8.0\n") && !cfg!(old_driver)).then_some(()).ok_or(UNSUPPORTED_PTX_VERSION)?;
        *out = d.handle();
        d.modules.insert(*out, (context, ptx));
    }
    cuModuleUnload(module: usize) { d.modules.remove(&module).ok_or(INVALID_HANDLE)? }
    cuModuleGetFunction(out: *mut usize, module: usize, name: *const c_char) {
        let ((context, ptx), name) = (d.modules.get(&module).ok_or(INVALID_HANDLE)?, CStr::from_ptr(name));
        let function = (*context, name.into(), argument_size(ptx, &name.to_string_lossy()).ok_or(NOT_FOUND)?);
        *out = d.handle();
        d.functions.insert(*out, function);
    }
    cuLaunchKernel(function: usize, x: u32, y: u32, z: u32, tx: u32, ty: u32, tz: u32, shared: u32, stream: usize, list: usize, extra: *const [usize; 5]) {
        require(shared == 0 && list == 0)?;
        d.launch(function, [[x, y, z], [tx, ty, tz]], stream, extra)?;
    }
}

/// The tests' way in. `command` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in(command: *const c_void, value: i64) -> u64 {
    use std::mem::{replace, take};
    locked(|d| match CStr::from_ptr(command.cast()).to_str().unwrap() {
        "allocations" => d.gpus.live.len() as u64,
        "bytes" => d.gpus.live.values().map(|memory| memory.len as u64).sum(),
        "events" => d.gpus.events.len() as u64,
        "modules" => d.modules.len() as u64,
        "active" => d.active as u64,
        "downloaded" => d.gpus.downloaded,
        "instructions" => d.gpus.instructions,
        "watch" => replace(&mut d.gpus.is_watched, value != 0).into(),
        "scattered loads" => warps::WARPS.lock().unwrap().scattered[0],
        "scattered stores" => warps::WARPS.lock().unwrap().scattered[1],
        "last stream" => d.last_stream as u64,
        "queued" => d.gpus.streams.values().map(|stream| stream.queue.len() as u64).sum(),
        // This runs all queued work first.
        "violations" => {
            d.gpus.run_all(None);
            take(&mut d.gpus.violations)
        }
        "devices" => replace(&mut d.devices, value as i32) as u64,
        "capacity" => replace(&mut d.gpus.capacity, value as usize) as u64,
        "attribute" => replace(&mut d.attribute, value as i32) as u64,
        "cannot wait" => replace(&mut d.cannot_wait, value != 0).into(),
        "lock" => replace(
            &mut d.holds_lock,
            std::mem::transmute::<i64, Option<extern "C" fn() -> i32>>(value),
        )
        .is_some()
        .into(),
        "pause" => replace(&mut d.is_paused, value != 0).into(),
        "capturing" => replace(&mut d.is_capturing, value != 0).into(),
        // Fails the call after this many, or none if negative. Tells whether one was still due.
        "fail" => replace(&mut d.fail_in, u64::try_from(value).ok()).is_some().into(),
        prefix => d
            .calls
            .iter()
            .filter(|(name, _)| name.starts_with(prefix))
            .map(|(_, calls)| calls)
            .sum(),
    })
}
