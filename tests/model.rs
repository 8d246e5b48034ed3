//! Random sequences of wrap, clone, slice, export, import, transfer, recover and drop, on several
//! threads, beside a model that knows each owner's values and holders.
//!
//! `ARROW_DEVICE_STEPS` sets the number of steps. `.ci/deep` takes a million, also under
//! ThreadSanitizer.

#[cfg(all(feature = "cuda", target_os = "linux"))]
mod stand_in;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_device::ffi::ArrowDeviceArray;
use arrow_device::{
    Allocator, ArrowOptions, Block, CopyPolicy, DType, Device, DeviceArray, DeviceBuffer, Error,
    Options, Pool, Request, Tensor, VecPool,
};
use fastrand::Rng;

const THREADS: usize = 4;
const LEN: usize = 24;

/// A `Vec` of this capacity has its release counter's address in its last word, so that the global
/// allocator can count its frees.
const CAPACITY: usize = 1021;

struct CountingFrees;

#[global_allocator]
static HEAP: CountingFrees = CountingFrees;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for CountingFrees {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: only `wrap` allocates with this layout, and its counter outlives the `Vec`.
        unsafe {
            if layout == Layout::new::<[u64; CAPACITY]>() {
                (*ptr.cast::<*const AtomicUsize>().add(CAPACITY - 1).read()).fetch_add(1, Relaxed);
            }
            System.dealloc(ptr, layout)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Vec,
    Typed,
    /// A `Vec` whose callback uses the crate, and now and then panics.
    Homing,
    /// A `Vec` that is lent from a pool, which has room for a few.
    Lent,
    Callback,
    Block,
}

/// The model of one owner. Its counts are relaxed, so that they hide no race from the sanitizer.
#[derive(Debug)]
struct Owner {
    kind: Kind,
    address: usize,
    releases: Arc<AtomicUsize>,
    /// Never more than the real holders. The `Arc` around this is never fewer.
    holders: AtomicUsize,
    /// Whether a slice has come back at an interior address, where it hides its owner.
    hidden: AtomicBool,
}

/// The counters of hidden blocks. On a GPU, the import that holds one is released by a later call.
static LATE: Mutex<Vec<Arc<AtomicUsize>>> = Mutex::new(Vec::new());

impl Drop for Owner {
    fn drop(&mut self) {
        if cfg!(feature = "cuda") && self.kind == Kind::Block && *self.hidden.get_mut() {
            return LATE.lock().unwrap().push(self.releases.clone());
        }
        let expected = usize::from(self.kind != Kind::Lent);
        assert!(self.releases.load(Relaxed) == expected || std::thread::panicking(), "{self:?}");
    }
}

/// A typed owner, which counts its drop.
struct Lender(Vec<u64>, Arc<AtomicUsize>);

impl AsRef<[u64]> for Lender {
    fn as_ref(&self) -> &[u64] {
        &self.0
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        self.1.fetch_add(1, Relaxed);
    }
}

#[derive(Debug)]
struct Counted(Arc<Pool>, Arc<AtomicUsize>);

impl Allocator for Counted {
    fn allocate(&self, request: &Request) -> Result<Block, Error> {
        let releases = self.1.clone();
        Ok(self.0.allocate(request)?.on_release(move |_| _ = releases.fetch_add(1, Relaxed)))
    }
}

enum Form {
    Tensor(Tensor),
    Arrow(arrow_buffer::Buffer),
    Bytes(bytes::Bytes),
    Column(arrow_schema::Field, arrow_array::ArrayRef),
    Dlpack(dlpark::versioned::Dlpack),
    C(ArrowDeviceArray, FFI_ArrowSchema),
}

/// One holder. The real one is dropped before the model's.
struct Handle {
    form: Form,
    expected: Expected,
}

#[derive(Clone)]
struct Expected {
    owner: Arc<Owner>,
    /// The owner's element `i` is `first + i`.
    first: u64,
    range: Range<usize>,
}

impl Expected {
    fn values(&self) -> Vec<u64> {
        self.range.clone().map(|index| self.first + index as u64).collect()
    }

    fn hold(self, form: Form) -> Handle {
        self.owner.holders.fetch_add(1, Relaxed);
        Handle { form, expected: self }
    }

    fn release(self, real: impl Sized) {
        self.owner.holders.fetch_sub(1, Relaxed);
        drop(real);
    }
}

fn over(buffer: DeviceBuffer) -> Tensor {
    let layout = arrow_device::Layout::row_major(&[buffer.len() / 8]).unwrap();
    Tensor::new(buffer, DType::U64, layout).unwrap()
}

/// Asking for a device's address changes what a drop waits for, so only the host's is compared.
fn address(tensor: &Tensor) -> Option<usize> {
    tensor.host_ptr().map(<*const u8>::addr)
}

fn adopt(tensor: Tensor, kind: Kind, first: u64, releases: Arc<AtomicUsize>) -> Handle {
    let address = address(&tensor).unwrap_or(0);
    let owner =
        Arc::new(Owner { kind, address, releases, holders: 0.into(), hidden: false.into() });
    Expected { owner, first, range: 0..tensor.len() }.hold(Form::Tensor(tensor))
}

/// Takes a `Vec` from its last holder, on whichever thread that was.
fn come_home(values: Vec<u64>, panics: bool) {
    let arrow = DeviceBuffer::from_vec(values).into_arrow().unwrap();
    let values = DeviceBuffer::from(arrow).into_vec::<u64>();
    // A failed assertion here would go no further, but a `Vec` that is not freed fails the test.
    match values {
        Ok(values) if values.len() == LEN => drop(values),
        other => std::mem::forget(other),
    }
    if panics {
        std::panic::resume_unwind(Box::new("on purpose"));
    }
}

fn wrap(pool: &VecPool, rng: &mut Rng) -> Handle {
    let (first, releases) = (rng.u64(..1 << 60), Arc::new(AtomicUsize::new(0)));
    let values = first..first + LEN as u64;
    let kind =
        rng.choice([Kind::Vec, Kind::Homing, Kind::Lent, Kind::Typed, Kind::Callback]).unwrap();
    let lender = || Lender(values.clone().collect(), releases.clone());
    let buffer = match kind {
        Kind::Lent => {
            let mut pooled = pool.vec(LEN);
            pooled.extend(values);
            // The pool's memory is reused and not freed, so its release is not counted. A release that
            // came too early would show as another owner's values.
            pool.lend(pooled)
        }
        Kind::Vec | Kind::Homing => {
            let mut roomy = Vec::<u64>::with_capacity(CAPACITY);
            let last = roomy.spare_capacity_mut()[CAPACITY - 1].as_mut_ptr();
            // SAFETY: the last word is spare, and has room for a pointer.
            unsafe { last.cast::<*const AtomicUsize>().write(Arc::as_ptr(&releases)) };
            roomy.extend(values);
            let panics = rng.u8(..8) == 0;
            match kind {
                Kind::Vec => DeviceBuffer::from_vec(roomy),
                _ => DeviceBuffer::from_vec_with(roomy, move |values| come_home(values, panics)),
            }
        }
        Kind::Typed => DeviceBuffer::from_owner(lender()),
        _ => {
            let lender = lender();
            let ptr = lender.0.as_ptr().cast();
            // SAFETY: the callback owns the values, and nothing writes them.
            unsafe { DeviceBuffer::from_raw(ptr, LEN * 8, Device::Cpu, move || drop(lender)) }
        }
    };
    adopt(over(buffer), kind, first, releases)
}

fn export(tensor: Tensor, rng: &mut Rng) -> Form {
    let buffer = |tensor: Tensor| tensor.into_buffer().unwrap();
    match rng.u8(..if tensor.device().is_host_accessible() { 5 } else { 2 }) {
        0 => Form::Dlpack(tensor.into_dlpack().unwrap()),
        1 => {
            let array = tensor.into_device_array("x", &ArrowOptions::new()).unwrap();
            array.into_ffi().map(|(array, schema)| Form::C(array, schema)).unwrap()
        }
        2 => Form::Arrow(buffer(tensor).into_arrow().unwrap()),
        3 => Form::Bytes(buffer(tensor).into_bytes().unwrap()),
        _ => tensor.into_arrow("x").map(|(field, array)| Form::Column(field, array)).unwrap(),
    }
}

/// Brings any form back as a tensor, which has to be a view of memory that is still there.
fn import(Handle { form, expected }: Handle) -> (Tensor, Expected) {
    let owner = &expected.owner;
    if matches!(form, Form::Bytes(_) | Form::C(..)) && expected.range.start > 0 {
        owner.hidden.store(true, Relaxed);
    }
    let tensor = match form {
        Form::Tensor(tensor) => tensor,
        Form::Arrow(buffer) => over(buffer.into()),
        Form::Bytes(bytes) => over(bytes.into()),
        Form::Column(field, array) => Tensor::from_arrow(&field, array).unwrap(),
        // SAFETY: our own export.
        Form::Dlpack(dlpack) => unsafe { Tensor::from_dlpack(dlpack) }.unwrap(),
        Form::C(array, schema) => {
            // SAFETY: our own export.
            let array = unsafe { DeviceArray::from_ffi(array, &schema) }.unwrap();
            array.to_tensor(&Options::new()).unwrap()
        }
    };
    assert_eq!(owner.releases.load(Relaxed), 0);
    if let Some(address) = address(&tensor) {
        assert_eq!(address, owner.address + expected.range.start * 8);
        assert_eq!(tensor.as_slice::<u64>().unwrap(), expected.values());
    }
    (tensor, expected)
}

/// It has to succeed for the only holder, and may succeed for no other. Returns a refused handle.
fn recover(tensor: Tensor, mut expected: Expected) -> Option<Handle> {
    let alone = Arc::get_mut(&mut expected.owner).is_some_and(|owner| !*owner.hidden.get_mut());
    let owner = &expected.owner;
    let outcome = match owner.kind {
        Kind::Typed => {
            tensor.into_owner().map(|lender: Lender| (lender.0.as_ptr().addr(), Ok(lender)))
        }
        _ => tensor.into_vec::<u64>().map(|values| (values.as_ptr().addr(), Err(values))),
    };
    let is_vec = matches!(owner.kind, Kind::Vec | Kind::Homing | Kind::Lent);
    let can = owner.kind == Kind::Typed || (is_vec && expected.range.start == 0);
    match outcome {
        Ok((address, recovered)) => {
            assert!(can && address == owner.address && owner.holders.load(Relaxed) == 1);
            assert!(recovered.as_ref().err().is_none_or(|values| *values == expected.values()));
            assert_eq!(owner.releases.load(Relaxed), 0);
            expected.release(recovered);
            None
        }
        Err(refused) => {
            assert!(!(can && alone), "{owner:?}: {refused}");
            Some(Handle { form: Form::Tensor(refused.into_inner()), expected })
        }
    }
}

struct World {
    /// Threads swap holders through these.
    shared: [Mutex<Option<Handle>>; 8],
    pools: Vec<(Device, Arc<Pool>)>,
    vecs: VecPool,
    recovered: AtomicUsize,
    written: AtomicUsize,
}

impl World {
    fn step(&self, own: &mut Vec<Handle>, rng: &mut Rng) {
        if own.len() < 3 || rng.u8(..10) == 0 {
            return own.push(wrap(&self.vecs, rng));
        }
        let handle = own.swap_remove(rng.usize(..own.len()));
        let choice = if own.len() > 6 { 0 } else { rng.u8(..12) };
        if choice < 2 {
            return handle.expected.release(handle.form);
        } else if choice < 4 {
            return own.extend(rng.choice(&self.shared).unwrap().lock().unwrap().replace(handle));
        }
        let (mut tensor, mut expected) = import(handle);
        match choice {
            4 | 5 => own.push(expected.clone().hold(Form::Tensor(tensor.clone()))),
            6 => {
                let start = if rng.bool() { 0 } else { rng.usize(..tensor.len()) };
                let end = rng.usize(start + 1..=tensor.len());
                tensor = tensor.slice(0, start..end, 1).unwrap();
                expected.range = expected.range.start + start..expected.range.start + end;
            }
            7 => {
                let ((device, pool), releases) = (rng.choice(&self.pools).unwrap(), Arc::default());
                let allocator = Arc::new(Counted(pool.clone(), Arc::clone(&releases)));
                let options = Options::new().copy(CopyPolicy::Always).allocator(allocator);
                let copy = tensor.to_device_with(*device, &options).unwrap();
                own.push(adopt(copy, Kind::Block, expected.values()[0], releases));
            }
            8 => {
                // Any other holder would see the values change.
                if let Ok(values) = tensor.as_mut_slice::<u64>() {
                    assert_eq!(expected.owner.holders.load(Relaxed), 1);
                    expected.first = rng.u64(..1 << 60);
                    values.copy_from_slice(&expected.values());
                    self.written.fetch_add(1, Relaxed);
                }
            }
            9 | 10 => {
                let refused = recover(tensor, expected);
                self.recovered.fetch_add(usize::from(refused.is_none()), Relaxed);
                return own.extend(refused);
            }
            _ => {}
        }
        let form = if rng.bool() { export(tensor, rng) } else { Form::Tensor(tensor) };
        own.push(Handle { form, expected });
    }
}

#[test]
fn each_owner_is_released_exactly_once() {
    let steps: usize =
        std::env::var("ARROW_DEVICE_STEPS").map_or(40_000, |steps| steps.parse().unwrap());
    let pools = std::iter::once((Device::Cpu, Arc::new(Pool::new(1 << 12))));
    #[cfg(all(feature = "cuda", target_os = "linux"))]
    let pools = {
        use arrow_device::CudaAllocator as Cuda;
        stand_in::set(c"fail", -1);
        let pool = |source| Arc::new(Pool::with_source(1 << 20, Arc::new(source)));
        let devices = [0, 1].map(|ordinal| (Device::Cuda(ordinal), pool(Cuda::device(ordinal))));
        pools.chain(devices).chain([(Device::CudaPinned, pool(Cuda::pinned(0)))])
    };
    let world = World {
        shared: Default::default(),
        pools: pools.collect(),
        vecs: VecPool::new(4 * 8 * LEN),
        recovered: 0.into(),
        written: 0.into(),
    };
    std::thread::scope(|scope| {
        for seed in 0..THREADS {
            let (world, mut rng, mut own) = (&world, Rng::with_seed(seed as u64), Vec::new());
            scope.spawn(move || {
                (0..steps / THREADS).for_each(|_| world.step(&mut own, &mut rng));
                own.into_iter().for_each(|handle| handle.expected.release(handle.form));
            });
        }
    });
    let World { shared, pools, vecs, recovered, written } = world;
    drop(shared);
    #[cfg(feature = "cuda")]
    arrow_device::release_cuda_staging();
    assert!(LATE.lock().unwrap().iter().all(|releases| releases.load(Relaxed) == 1));
    assert!(pools.into_iter().all(|(_, pool)| pool.stats().used_bytes == 0));
    assert!(vecs.stats().used_bytes == 0 && vecs.stats().hits > steps as u64 / 200);
    let counts = [recovered, written].map(AtomicUsize::into_inner);
    assert!(counts.iter().all(|&count| count > steps / 200), "too few successes: {counts:?}");
    #[cfg(all(feature = "cuda", target_os = "linux"))]
    {
        arrow_device::release_cuda_staging();
        assert_eq!([c"violations", c"allocations", c"events"].map(stand_in::count), [0; 3]);
    }
}
