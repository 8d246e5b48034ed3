//! A stand-in for NVIDIA's driver library, built by the tests with plain `rustc`.
//!
//! It checks ownership and ordering under the least forgiving schedule, and says nothing of speed:
//! - Device addresses fault when the host reads them.
//! - A stream runs only as far as something waits for it, so a missing wait reads poison.
//! - Freeing waits for nothing. Work that then touches the memory counts as a violation.
//! - Calls and live objects are counted, and any call can be made to fail.
#![allow(
    non_snake_case,
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks,
    missing_docs
)]
#![allow(unsafe_op_in_unsafe_fn, reason = "every function trusts its caller, as the driver does")]

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_char, c_void};

const FRESH: u8 = 0xCD;
const FREED: u8 = 0xDD;

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const INVALID_CONTEXT: u32 = 201;
const INVALID_HANDLE: u32 = 400;
const NOT_READY: u32 = 600;
const UNKNOWN: u32 = 999;

type Outcome<T = ()> = Result<T, u32>;

unsafe extern "C" {
    fn mmap(at: usize, len: usize, protection: i32, flags: i32, file: i32, offset: i64) -> usize;
    fn pthread_mutex_lock(mutex: *mut [u64; 8]) -> i32;
    fn pthread_mutex_unlock(mutex: *mut [u64; 8]) -> i32;
}

struct Memory {
    len: usize,
    /// Where the bytes really are. For host memory that is its address.
    backing: usize,
    on_device: bool,
    freed: bool,
}

enum Work {
    Copy { to: usize, from: usize, len: usize },
    Write { to: usize, bytes: Vec<u8> },
    Wait(Point),
}

/// A stream, and how much of its work has to have run.
type Point = (usize, u64);

#[derive(Default)]
struct Stream {
    context: usize,
    queue: VecDeque<Work>,
    done: u64,
}

struct Driver {
    devices: i32,
    memory: BTreeMap<usize, Memory>,
    streams: BTreeMap<usize, Stream>,
    events: BTreeMap<usize, (usize, Option<Point>)>,
    next_handle: usize,
    calls: BTreeMap<&'static str, u64>,
    fail_in: Option<u64>,
    /// As during a graph capture.
    cannot_wait: bool,
    /// A bit for each device that has been opened.
    active: i32,
    attribute: i32,
    violations: u64,
}

static mut DRIVER: Driver = Driver {
    devices: 2,
    memory: BTreeMap::new(),
    streams: BTreeMap::new(),
    events: BTreeMap::new(),
    next_handle: 0x1000,
    calls: BTreeMap::new(),
    fail_in: None,
    cannot_wait: false,
    active: 0,
    attribute: 1,
    violations: 0,
};

/// Under the C library's mutex, because ThreadSanitizer cannot see Rust's in a library built without it.
fn locked<R>(body: impl FnOnce(&mut Driver) -> R) -> R {
    static mut MUTEX: [u64; 8] = [0; 8];
    let driver = &raw mut DRIVER;
    unsafe {
        pthread_mutex_lock(&raw mut MUTEX);
        let result = body(&mut *driver);
        pthread_mutex_unlock(&raw mut MUTEX);
        result
    }
}

thread_local! {
    /// A context's handle is its device's ordinal plus one.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

fn context() -> Outcome<usize> {
    Some(CURRENT.get()).filter(|&context| context != 0).ok_or(INVALID_CONTEXT)
}

impl Driver {
    fn handle(&mut self) -> usize {
        self.next_handle += 16;
        self.next_handle
    }

    /// 0 and 1 are the current context's default stream, and 2 its per-thread one.
    fn stream(&mut self, handle: usize) -> Outcome<usize> {
        if handle > 2 {
            return self.streams.contains_key(&handle).then_some(handle).ok_or(INVALID_HANDLE);
        }
        let context = context()?;
        let key = context * 16 + handle.max(1);
        self.streams.entry(key).or_insert_with(|| Stream { context, ..Stream::default() });
        Ok(key)
    }

    fn end(&self, stream: usize) -> Point {
        (stream, self.streams[&stream].done + self.streams[&stream].queue.len() as u64)
    }

    fn push(&mut self, stream: usize, work: Work) -> Outcome {
        let stream = self.stream(stream)?;
        self.streams.get_mut(&stream).unwrap().queue.push_back(work);
        Ok(())
    }

    unsafe fn run(&mut self, (id, until): Point) {
        while let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.done < until) {
            stream.done += 1;
            match stream.queue.pop_front().unwrap() {
                Work::Wait(point) => self.run(point),
                Work::Copy { to, from, len } => self.resolve(to).copy_from(self.resolve(from), len),
                Work::Write { to, bytes } => {
                    self.resolve(to).copy_from(bytes.as_ptr(), bytes.len())
                }
            }
        }
    }

    fn find(&self, address: usize) -> Option<(usize, &Memory)> {
        let (&base, memory) = self.memory.range(..=address).next_back()?;
        (address < base + memory.len).then_some((address - base, memory))
    }

    fn resolve(&mut self, address: usize) -> *mut u8 {
        let found =
            self.find(address).map(|(offset, memory)| (memory.backing + offset, memory.freed));
        let (real, freed) = found.unwrap_or((address, false));
        self.violations += u64::from(freed);
        real as *mut u8
    }

    /// Checks that a range is inside one live allocation, or pageable where the host is expected.
    fn check(&self, address: usize, len: usize, on_device: Option<bool>) -> Outcome {
        let valid = match self.find(address) {
            Some((offset, memory)) => {
                !memory.freed
                    && offset + len <= memory.len
                    && (on_device != Some(false) || !memory.on_device)
            }
            None => on_device != Some(true),
        };
        if valid && len > 0 { Ok(()) } else { Err(INVALID_VALUE) }
    }

    unsafe fn copy(
        &mut self,
        stream: usize,
        (to, to_device): (usize, Option<bool>),
        (from, from_device): (usize, Option<bool>),
        len: usize,
    ) -> Outcome {
        context()?;
        self.check(to, len, to_device)?;
        self.check(from, len, from_device)?;
        match self.find(from) {
            Some(_) => self.push(stream, Work::Copy { to, from, len }),
            None => self.push(
                stream,
                Work::Write {
                    to,
                    bytes: std::slice::from_raw_parts(from as *const u8, len).to_vec(),
                },
            ),
        }
    }

    unsafe fn allocate(&mut self, out: *mut usize, len: usize, on_device: bool) -> Outcome {
        context()?;
        match len {
            0 => return Err(INVALID_VALUE),
            0x4000_0000.. => return Err(OUT_OF_MEMORY),
            _ => {}
        }
        // Addresses are never used again, so that a late access is always noticed.
        let map = |protection| mmap(0, len, protection, 0x22, -1, 0);
        let backing = map(3);
        (backing as *mut u8).write_bytes(FRESH, len);
        *out = if on_device { map(0) } else { backing };
        self.memory.insert(*out, Memory { len, backing, on_device, freed: false });
        Ok(())
    }

    unsafe fn free(&mut self, address: usize) -> Outcome {
        context()?;
        let memory =
            self.memory.get_mut(&address).filter(|memory| !memory.freed).ok_or(INVALID_VALUE)?;
        memory.freed = true;
        (memory.backing as *mut u8).write_bytes(FREED, memory.len);
        Ok(())
    }

    fn event(&self, event: usize) -> Outcome<Option<Point>> {
        Ok(self.events.get(&event).ok_or(INVALID_HANDLE)?.1)
    }

    unsafe fn run_all(&mut self, context: Option<usize>) {
        let streams = self
            .streams
            .iter()
            .filter(|(_, stream)| context.is_none_or(|context| stream.context == context));
        let ends: Vec<Point> = streams.map(|(&id, _)| self.end(id)).collect();
        ends.into_iter().for_each(|end| self.run(end));
    }
}

fn call(driver: &mut Driver, name: &'static str, body: impl FnOnce(&mut Driver) -> Outcome) -> u32 {
    *driver.calls.entry(name).or_default() += 1;
    let fail = driver.fail_in == Some(0) || (driver.cannot_wait && name.ends_with("Synchronize"));
    driver.fail_in = driver.fail_in.and_then(|calls| calls.checked_sub(1));
    if fail {
        return if name.contains("Alloc") { OUT_OF_MEMORY } else { UNKNOWN };
    }
    let status = body(driver).err().unwrap_or(0);
    if matches!(status, INVALID_VALUE | INVALID_CONTEXT | INVALID_HANDLE) {
        eprintln!("stand-in driver: {name} was misused ({status})");
        driver.violations += 1;
    }
    status
}

macro_rules! driver {
    ($d:ident; $($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            locked(|driver| call(driver, stringify!($name), |$d| {
                let _ = &$d;
                $body;
                Ok(())
            }))
        }
    )*};
}

const DEVICE: Option<bool> = Some(true);
const HOST: Option<bool> = Some(false);

driver! { d;
    cuInit(_flags: u32) { (d.devices > 0).then_some(()).ok_or(NO_DEVICE)? }
    cuGetErrorString(_code: u32, out: *mut *const c_char) { *out = c"an error of the stand-in".as_ptr() }
    cuDeviceGetCount(out: *mut i32) { *out = d.devices }
    cuDeviceGet(out: *mut i32, ordinal: i32) { *out = (0..d.devices).find(|&device| device == ordinal).ok_or(INVALID_DEVICE)? }
    cuDeviceGetAttribute(out: *mut i32, _attribute: u32, _device: i32) { *out = d.attribute }
    cuDevicePrimaryCtxRetain(out: *mut usize, device: i32) { (*out, d.active) = (device as usize + 1, d.active | 1 << device) }
    cuDevicePrimaryCtxGetState(device: i32, _flags: *mut u32, out: *mut i32) { *out = d.active >> device & 1 }
    cuDevicePrimaryCtxRelease_v2(_device: i32) {}
    cuCtxGetCurrent(out: *mut usize) { *out = CURRENT.get() }
    cuCtxSetCurrent(context: usize) { CURRENT.set(context) }
    cuCtxSynchronize() { d.run_all(Some(context()?)) }

    cuStreamCreate(out: *mut usize, _flags: u32) {
        let stream = Stream { context: context()?, ..Stream::default() };
        *out = d.handle();
        d.streams.insert(*out, stream);
    }
    // Its queued work stays, as the driver's would.
    cuStreamDestroy_v2(stream: usize) { d.stream(stream)? }
    cuStreamSynchronize(stream: usize) {
        let stream = d.stream(stream)?;
        d.run(d.end(stream));
    }
    cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) {
        if let Some(point) = d.event(event)? {
            d.push(stream, Work::Wait(point))?;
        }
    }

    cuEventCreate(out: *mut usize, _flags: u32) {
        let context = context()?;
        *out = d.handle();
        d.events.insert(*out, (context, None));
    }
    cuEventRecord(event: usize, stream: usize) {
        let stream = d.stream(stream)?;
        let (context, end) = (d.streams[&stream].context, d.end(stream));
        d.events.get_mut(&event).filter(|event| event.0 == context).ok_or(INVALID_HANDLE)?.1 = Some(end);
    }
    cuEventQuery(event: usize) { d.event(event)?.is_none_or(|(stream, until)| d.streams[&stream].done >= until).then_some(()).ok_or(NOT_READY)? }
    cuEventSynchronize(event: usize) { d.event(event)?.into_iter().for_each(|point| d.run(point)) }
    cuEventDestroy_v2(event: usize) { d.events.remove(&event).ok_or(INVALID_HANDLE)? }

    cuMemAlloc_v2(out: *mut usize, len: usize) { d.allocate(out, len, true)? }
    cuMemAllocAsync(out: *mut usize, len: usize, _stream: usize) { d.allocate(out, len, true)? }
    cuMemHostAlloc(out: *mut usize, len: usize, _flags: u32) { d.allocate(out, len, false)? }
    cuMemAllocManaged(out: *mut usize, len: usize, _flags: u32) { d.allocate(out, len, false)? }
    cuMemFree_v2(address: usize) { d.free(address)? }
    cuMemFreeHost(address: usize) { d.free(address)? }
    // The earliest that it could happen: as soon as its own stream allows.
    cuMemFreeAsync(address: usize, stream: usize) {
        let stream = d.stream(stream)?;
        d.run(d.end(stream));
        d.free(address)?;
    }

    cuMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) {
        d.check(to, len, DEVICE)?;
        d.push(stream, Work::Write { to, bytes: vec![byte; len] })?;
    }
    cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) { d.copy(stream, (to, None), (from, None), len)? }
    cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) { d.copy(stream, (to, DEVICE), (from, HOST), len)? }
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) { d.copy(stream, (to, HOST), (from, DEVICE), len)? }
    cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) { d.copy(stream, (to, DEVICE), (from, DEVICE), len)? }
    cuMemcpyPeerAsync(to: usize, _to_context: usize, from: usize, _from_context: usize, len: usize, stream: usize) {
        d.copy(stream, (to, DEVICE), (from, DEVICE), len)?
    }
    // `CUDA_MEMCPY2D` as words: the device addresses, the pitches, and then the width and height.
    cuMemcpy2DAsync_v2(copy: *const [usize; 16], stream: usize) {
        let [from, from_pitch, to, to_pitch, width, rows] = [4, 6, 11, 13, 14, 15].map(|word| (*copy)[word]);
        for row in 0..rows {
            d.copy(stream, (to + row * to_pitch, DEVICE), (from + row * from_pitch, DEVICE), width)?;
        }
    }
}

/// The tests' way in. `command` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in(command: *const c_void, value: i64) -> u64 {
    locked(|d| match std::ffi::CStr::from_ptr(command.cast()).to_str().unwrap() {
        "allocations" => d.memory.values().filter(|memory| !memory.freed).count() as u64,
        "events" => d.events.len() as u64,
        "queued" => d.streams.values().map(|stream| stream.queue.len() as u64).sum(),
        "violations" => {
            d.run_all(None);
            std::mem::take(&mut d.violations)
        }
        "devices" => std::mem::replace(&mut d.devices, value as i32) as u64,
        "attribute" => std::mem::replace(&mut d.attribute, value as i32) as u64,
        "cannot wait" => u64::from(std::mem::replace(&mut d.cannot_wait, value != 0)),
        // Fails the call after this many, or none if negative. Tells whether one was still due.
        "fail" => u64::from(std::mem::replace(&mut d.fail_in, u64::try_from(value).ok()).is_some()),
        prefix => d
            .calls
            .iter()
            .filter(|(name, _)| name.starts_with(prefix))
            .map(|(_, calls)| calls)
            .sum(),
    })
}
