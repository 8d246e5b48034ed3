//! Allocators, the pool, and the environment allocator with its C form.

mod common;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use arrow_device::{
    AlignedAllocator, Allocator, ArrowOptions, Block, CopyPolicy, DType, Device, Error, Options,
    OwnerKind, Pool, Request, Tensor, VecAllocator, env,
};
use common::{Counter, arange};
use dlpark::ffi::{DLDevice, DLManagedTensorVersioned, DLTensor};
use dlpark::versioned::Dlpack;
use proptest::prelude::*;

/// Counts, and hands out dirty memory.
#[derive(Debug, Default)]
struct Counting {
    allocated: Counter,
    released: Counter,
}

impl Allocator for Counting {
    fn allocate(&self, request: &Request) -> Result<Block, Error> {
        let mut block = VecAllocator::new().allocate(request)?;
        block.as_uninit_mut()?.fill(MaybeUninit::new(0xAB));
        self.allocated.bump();
        let released = self.released.callback();
        Ok(block.on_release(|_| released()))
    }
}

struct With(fn(&Request) -> Result<Block, Error>);

impl Allocator for With {
    fn allocate(&self, request: &Request) -> Result<Block, Error> {
        self.0(request)
    }
}

impl std::fmt::Debug for With {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("With")
    }
}

fn zeros(len: usize, allocator: Arc<dyn Allocator>) -> Result<Tensor, Error> {
    Tensor::zeros_in(&[len], DType::U8, Device::Cpu, allocator)
}

#[test]
fn results_are_vecs_by_default_and_aligned_on_request() {
    let tensor = Tensor::zeros(&[2, 3], DType::F64, Device::Cpu).unwrap();
    let pointer = tensor.host_ptr();
    let values = tensor.into_vec::<f64>().unwrap();
    assert_eq!((Some(values.as_ptr().cast()), values), (pointer, vec![0.0; 6]));

    for (allocator, align) in
        [(AlignedAllocator::default(), 64), (AlignedAllocator::new(4096).unwrap(), 4096)]
    {
        let tensor = zeros(3, Arc::new(allocator)).unwrap();
        assert_eq!(
            (tensor.host_ptr().unwrap().addr() % align, tensor.owner_kind()),
            (0, OwnerKind::Allocator)
        );
        assert_error!(tensor.into_vec::<u8>(), Error::WrongOwner { .. });
    }
    assert_error!(AlignedAllocator::new(48), Error::InvalidArgument { .. });
}

#[test]
fn dirty_memory_is_zeroed_and_released_once_after_a_trip_through_arrow() {
    let allocator = Arc::new(Counting::default());
    let (field, array) = zeros(100, allocator.clone()).unwrap().into_arrow("x").unwrap();
    let mut tensor = Tensor::from_arrow(&field, array).unwrap();
    assert_eq!(tensor.as_mut_slice::<u8>().unwrap(), [0; 100]);
    assert_eq!((allocator.allocated.get(), allocator.released.get()), (1, 0));
    drop(tensor);
    assert_eq!(allocator.released.get(), 1);
    assert!(zeros(0, allocator.clone()).unwrap().is_empty());
    assert_eq!(allocator.allocated.get(), 1);
}

#[test]
fn a_block_is_written_before_it_is_read() {
    let request = Request::new(&[2], DType::U16, Device::Cpu).unwrap().zeroed();
    let mut block = Block::allocate(&request, Arc::new(VecAllocator::new())).unwrap();
    block.as_uninit_mut().unwrap().fill(MaybeUninit::new(1));
    assert_eq!(block.into_zeroed().unwrap().as_slice::<u16>().unwrap(), [0, 0]);

    let mut block = Block::allocate(&request, Arc::new(Pool::new(0))).unwrap();
    block.as_uninit_mut().unwrap().fill(MaybeUninit::new(1));
    // SAFETY: just filled.
    assert_eq!(unsafe { block.assume_init() }.as_slice::<u16>().unwrap(), [257, 257]);
}

#[test]
fn copies_come_from_the_chosen_then_the_scopes_then_the_sources_allocator() {
    let [chosen, scoped, source] = [(); 3].map(|()| Arc::new(Counting::default()));
    let counts = || [&chosen, &scoped, &source].map(|allocator| allocator.allocated.get());
    let tensor = Tensor::zeros_in(&[2, 2], DType::I32, Device::Cpu, source.clone()).unwrap();
    let (transposed, always) =
        (tensor.permute(&[1, 0]).unwrap(), Options::new().copy(CopyPolicy::Always));
    let (field, array) = tensor.clone().into_arrow("x").unwrap();
    let column = arrow_device::Column::new(field, [array]);

    let copy_everything = || {
        transposed.contiguous().unwrap();
        transposed.clone().into_arrow("x").unwrap();
        tensor.clone().make_mut::<i32>().unwrap();
        tensor.clone().into_buffer().unwrap().make_mut::<i32>().unwrap();
        column.to_tensor(&always).unwrap();
    };
    copy_everything();
    assert_eq!(counts(), [0, 0, 6]);
    env::with_allocator(Some(scoped.clone()), || {
        copy_everything();
        let options = always.clone().allocator(chosen.clone());
        tensor.contiguous_with(&options).unwrap();
        column.to_tensor(&options).unwrap();
        column.validity(&options).unwrap();
        transposed
            .clone()
            .into_arrow_with("x", &ArrowOptions::new().allocator(chosen.clone()))
            .unwrap();
        assert_eq!(tensor.to_vec::<i32>().unwrap(), [0; 4]);
    });
    assert_eq!(counts(), [4, 5, 6]);
}

#[test]
fn a_wrong_block_is_refused() {
    let short =
        With(|_| VecAllocator::new().allocate(&Request::new(&[1], DType::U64, Device::Cpu)?));
    let misaligned = With(|request| {
        // SAFETY: the blocks below are refused before they are used.
        Ok(unsafe {
            Block::from_raw(std::ptr::without_provenance_mut(1), request.size(), Device::Cpu, || ())
        })
    });
    let elsewhere = With(|request| {
        // SAFETY: as above.
        Ok(unsafe {
            Block::from_raw(
                std::ptr::without_provenance_mut(64),
                request.size(),
                Device::Cuda(0),
                || (),
            )
        })
    });
    for liar in [short, misaligned, elsewhere].map(Arc::new) {
        for allocator in
            [liar.clone() as Arc<dyn Allocator>, Arc::new(Pool::with_source(1 << 20, liar))]
        {
            assert_error!(
                Tensor::zeros_in(&[100], DType::F32, Device::Cpu, allocator),
                Error::Allocator { .. }
            );
        }
    }
}

#[test]
fn an_allocator_for_another_device_zeroes_for_itself() {
    let device = Device::from(DLDevice::metal(0));
    // SAFETY: nothing here can reach this device, so any address and contents will do.
    let metal = Arc::new(With(|request| unsafe {
        let block = Block::from_raw(
            std::ptr::without_provenance_mut(256),
            request.size(),
            request.device(),
            || (),
        );
        Ok(if request.shape() == [1] { block.assume_zeroed() } else { block })
    }));
    assert_eq!(Tensor::zeros_in(&[1], DType::F32, device, metal.clone()).unwrap().device(), device);
    assert_error!(
        Tensor::zeros_in(&[2], DType::F32, device, metal.clone()),
        Error::UnsupportedDevice { .. }
    );
    let mut block =
        Block::allocate(&Request::new(&[2], DType::F32, device).unwrap(), metal).unwrap();
    assert_error!(block.as_uninit_mut(), Error::NotOnHost { .. });
    assert_error!(Tensor::zeros(&[1], DType::F32, device), Error::UnsupportedDevice { .. });
}

#[test]
fn the_pool_reuses_released_blocks_and_never_live_ones() {
    let source = Arc::new(Counting::default());
    let pool = Arc::new(Pool::with_source(4096, source.clone()));
    let mut first = zeros(1000, pool.clone()).unwrap();
    first.as_mut_slice::<u8>().unwrap().fill(7);
    let (pointer, held) = (first.host_ptr(), first.into_arrow("x").unwrap());
    let second = zeros(1000, pool.clone()).unwrap();
    assert_ne!(second.host_ptr(), pointer);

    drop(held);
    let third = zeros(990, pool.clone()).unwrap();
    assert_eq!((third.host_ptr(), third.as_slice::<u8>().unwrap()), (pointer, &[0; 990][..]));
    drop(second);
    let stats = pool.stats();
    assert_eq!((stats.hits, stats.misses, stats.used_bytes, stats.idle_bytes), (1, 2, 1024, 1024));

    pool.trim(0);
    assert_eq!((pool.stats().idle_bytes, source.released.get()), (0, 1));
    drop((pool, third));
    assert_eq!(source.released.get(), 2);
}

#[test]
fn the_pool_frees_idle_blocks_when_memory_runs_out() {
    static LIVE: std::sync::LazyLock<Counting> = std::sync::LazyLock::new(Counting::default);
    let one_at_a_time = With(|request| match LIVE.allocated.get() - LIVE.released.get() {
        0 => LIVE.allocate(request),
        _ => Err(Error::OutOfMemory { bytes: request.size(), device: request.device() }),
    });
    let pool = Arc::new(Pool::with_source(1 << 20, Arc::new(one_at_a_time)));
    zeros(100, pool.clone()).unwrap();
    let _held = zeros(5000, pool.clone()).unwrap();
    assert_error!(zeros(100, pool), Error::OutOfMemory { .. });
}

proptest! {
    #![proptest_config(common::config(100))]

    #[test]
    fn the_pool_never_holds_more_than_its_cap(steps in prop::collection::vec((1..6000_usize, 0..8_usize), 0..100), cap in 0..10_000_usize) {
        let source = Arc::new(Counting::default());
        let pool = Arc::new(Pool::with_source(cap, source.clone()));
        let mut slots = [const { None }; 8];
        for (len, slot) in steps {
            slots[slot] = Some(zeros(len, pool.clone()).unwrap());
            let live: usize = slots.iter().flatten().map(Tensor::len).sum();
            prop_assert!(pool.stats().idle_bytes <= cap);
            prop_assert!((live..=live + live / 8 + 64 * 8).contains(&pool.stats().used_bytes));
        }
        drop((slots, pool));
        prop_assert_eq!(source.allocated.get(), source.released.get());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn large_blocks_are_advised_as_huge_pages() {
    let tensor = Tensor::zeros(&[16 << 20], DType::U8, Device::Cpu).unwrap();
    let middle = tensor.host_ptr().unwrap().addr() + (8 << 20);
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let holds_it = |line: &str| {
        let bound = |text: &str| usize::from_str_radix(text, 16).ok();
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some((bound(start)?..bound(end)?).contains(&middle))
    };
    let flags = maps
        .lines()
        .skip_while(|line| holds_it(line) != Some(true))
        .find(|line| line.starts_with("VmFlags"));
    let supported = std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists();
    assert_eq!(flags.unwrap().contains(" hg"), supported);
}

#[cfg(feature = "pool")]
#[test]
fn a_claim_lasts_until_the_memory_leaves() {
    use arrow_buffer::{MemoryPool, TrackingMemoryPool};
    let accounts = TrackingMemoryPool::default();
    let buffer = arrow_device::DeviceBuffer::from_vec(Vec::<u32>::with_capacity(10));
    buffer.claim(&accounts);
    buffer.clone().claim(&accounts);
    assert_eq!(accounts.used(), 40);
    let _values = buffer.into_vec::<u32>().unwrap();
    assert_eq!(accounts.used(), 0);

    let array =
        zeros(64, Arc::new(Pool::new(0))).unwrap().into_buffer().unwrap().into_arrow().unwrap();
    array.claim(&accounts);
    assert_eq!(accounts.used(), 64);
}

#[test]
fn scopes_nest_unset_and_survive_a_panic() {
    let (outer, inner) = (Arc::new(Counting::default()), Arc::new(Counting::default()));
    let allocate = || env::zeros(&[1], DType::U8, Device::Cpu);
    env::with_allocator(Some(outer.clone()), || {
        env::with_allocator(Some(inner.clone()), allocate).unwrap();
        assert_error!(env::with_allocator(None, allocate), Error::NoAllocator);
        assert_error!(std::thread::spawn(allocate).join().unwrap(), Error::NoAllocator);
        std::panic::catch_unwind(|| env::with_allocator(None, || panic!("expected by this test")))
            .unwrap_err();
        allocate().unwrap();
    });
    assert_eq!((outer.allocated.get(), inner.allocated.get()), (1, 1));
    assert_error!(allocate(), Error::NoAllocator);
    common::says(allocate(), "set one with `env::with_allocator`");
}

#[test]
fn a_scope_for_another_device_is_passed_over_by_copies_only() {
    env::with_allocator(
        Some(Arc::new(With(|request| Err(Error::UnsupportedDevice { device: request.device() })))),
        || {
            assert_eq!(
                arange(&[2]).slice(0, .., -1).unwrap().contiguous().unwrap().owner_kind(),
                OwnerKind::Vec
            );
            assert_error!(
                env::zeros(&[1], DType::U8, Device::Cpu),
                Error::UnsupportedDevice { .. }
            );
        },
    );
}

type SetError = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char);

/// Calls our C allocator as a C library would.
fn allocate_in_c(mut shape: Vec<i64>) -> Result<Dlpack, (String, String)> {
    unsafe extern "C" fn set_error(
        context: *mut c_void,
        kind: *const c_char,
        message: *const c_char,
    ) {
        // SAFETY: the context is the list below, and the allocator passes strings.
        unsafe {
            let text = |text| CStr::from_ptr(text).to_string_lossy().into_owned();
            (*context.cast::<Vec<(String, String)>>()).push((text(kind), text(message)));
        }
    }
    let allocate =
        env::with_allocator(Some(Arc::new(VecAllocator::new())), env::dlpack_allocator).unwrap();
    let (ndim, dtype) = (shape.len() as i32, DType::F32.to_dlpack());
    let mut prototype = DLTensor {
        ndim,
        dtype,
        shape: shape.as_mut_ptr(),
        device: DLDevice::CPU,
        ..Default::default()
    };
    let (mut out, mut errors) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the arguments are valid.
    let status = unsafe {
        allocate(&raw mut prototype, &raw mut out, (&raw mut errors).cast(), Some(set_error))
    };
    assert_eq!(errors.len(), usize::from(status != 0));
    // SAFETY: on success the tensor is ours.
    errors.pop().map_or_else(|| Ok(unsafe { Dlpack::from_raw(out) }.unwrap()), Err)
}

#[test]
fn c_code_allocates_from_the_environment() {
    assert!(env::dlpack_allocator().is_none());
    assert!(allocate_in_c(vec![1]).err().unwrap().1.contains("no environment allocator"));

    let counting = Arc::new(Counting::default());
    env::with_allocator(Some(counting.clone()), || {
        let tensor = allocate_in_c(vec![2, 3]).unwrap();
        assert_eq!((tensor.validate().unwrap().shape(), tensor.flags().bits()), (&[2, 3][..], 0));
        assert_eq!(allocate_in_c(vec![-1]).err().unwrap().0, "ValueError");
        assert_eq!(allocate_in_c(vec![1 << 58]).err().unwrap().0, "MemoryError");
    });
    assert_eq!((counting.allocated.get(), counting.released.get()), (1, 1));

    let failure = |allocator| {
        env::with_allocator(Some(Arc::new(With(allocator))), || {
            allocate_in_c(vec![1]).err().unwrap()
        })
    };
    let quota = failure(|_| {
        Err(Error::Allocator { kind: "QuotaError".into(), message: "über budget".into() })
    });
    assert_eq!(quota, ("QuotaError".into(), "über budget".into()));
    assert_eq!(failure(|_| panic!("expected by this test")).0, "RuntimeError");
}

/// A C library's allocator, whose behaviour the first axis chooses.
unsafe extern "C" fn foreign(
    prototype: *mut DLTensor,
    out: *mut *mut DLManagedTensorVersioned,
    context: *mut c_void,
    set_error: Option<SetError>,
) -> c_int {
    // SAFETY: the caller follows DLPack's contract.
    unsafe {
        let rows = *(*prototype).shape as usize;
        let fresh = |shape: &[usize], dtype| {
            Tensor::zeros_in(shape, dtype, Device::Cpu, FOREIGN.with(Arc::clone)).unwrap()
        };
        let right = fresh(&[rows, 2], DType::F32);
        let tensor = match rows {
            2 => {
                set_error.unwrap()(context, c"OutOfBudget".as_ptr(), c"no more".as_ptr());
                return -1;
            }
            3 => return 7,
            4 => return 0,
            5 => fresh(&[rows, 1], DType::F32),
            6 => fresh(&[rows, 2], DType::I32),
            7 => fresh(&[2, rows], DType::F32).permute(&[1, 0]).unwrap(),
            8 => right.clone(),
            _ => right,
        };
        *out = tensor.into_dlpack().unwrap().into_raw();
        if rows == 9 {
            (**out).dl_tensor.device = DLDevice::cuda(0);
        }
        0
    }
}

thread_local! {
    static FOREIGN: Arc<Counting> = Arc::default();
}

#[test]
fn a_c_allocator_serves_the_environment_and_is_checked() {
    // SAFETY: `foreign` returns new memory.
    let allocator = unsafe { env::from_dlpack_allocator(Some(foreign)) };
    // SAFETY: there is no function.
    assert!(unsafe { env::from_dlpack_allocator(None) }.is_none());
    env::with_allocator(allocator, || {
        let allocate = |rows| env::zeros(&[rows, 2], DType::F32, Device::Cpu);
        assert_eq!(allocate(1).unwrap().as_mut_slice::<f32>().unwrap(), [0.0; 2]);
        assert_error!(allocate(2), Error::Allocator { kind, message } if kind == "OutOfBudget" && message == "no more");
        for rows in 3..=9 {
            assert_error!(allocate(rows), Error::Allocator { kind, .. } if kind == "RuntimeError");
        }
        // SAFETY: our own function.
        let again = unsafe { env::from_dlpack_allocator(env::dlpack_allocator()) };
        env::with_allocator(again, || allocate(1)).unwrap();
    });
    FOREIGN.with(|foreign| assert_eq!(foreign.allocated.get(), foreign.released.get()));
}

#[test]
fn a_block_that_was_one_of_our_exports_has_one_owner() {
    // SAFETY: `foreign` returns new memory.
    let allocator = unsafe { env::from_dlpack_allocator(Some(foreign)) }.unwrap();
    let tensor = Tensor::zeros_in(&[1, 2], DType::F32, Device::Cpu, allocator).unwrap();
    let mut buffer = tensor.into_buffer().unwrap();
    let arrow = buffer.clone().into_arrow().unwrap();
    let reader = arrow_device::DeviceBuffer::from(arrow.clone());
    drop(arrow);
    assert_error!(buffer.as_mut_slice::<u8>(), Error::Shared);
    drop(reader);
    buffer.as_mut_slice::<u8>().unwrap();
}

#[test]
fn panics_in_all_that_an_owner_holds_stay_out_of_a_deleter() {
    #[derive(Debug)]
    struct Bomb(Counter);
    impl Drop for Bomb {
        fn drop(&mut self) {
            self.0.bump();
            panic!("expected by this test");
        }
    }
    impl Allocator for Bomb {
        fn allocate(&self, request: &Request) -> Result<Block, Error> {
            let bomb = Bomb(self.0.clone());
            Ok(VecAllocator::new().allocate(request)?.on_release(move |_| drop(bomb)))
        }
    }
    let panics = Counter::default();
    let tensor = Tensor::zeros_in(&[1], DType::U8, Device::Cpu, Arc::new(Bomb(panics.clone())));
    let tensor = tensor.unwrap();
    #[cfg(feature = "pool")]
    {
        use arrow_buffer::{MemoryPool, MemoryReservation};
        #[derive(Debug)]
        struct Accounts(Counter);
        impl MemoryReservation for Bomb {
            fn size(&self) -> usize {
                0
            }
            fn resize(&mut self, _: usize) {}
        }
        impl MemoryPool for Accounts {
            fn reserve(&self, _: usize) -> Box<dyn MemoryReservation> {
                Box::new(Bomb(self.0.clone()))
            }
            fn available(&self) -> isize {
                0
            }
            fn used(&self) -> usize {
                0
            }
            fn capacity(&self) -> usize {
                0
            }
        }
        tensor.clone().into_buffer().unwrap().claim(&Accounts(panics.clone()));
    }
    drop(tensor.into_dlpack().unwrap());
    assert_eq!(panics.get(), if cfg!(feature = "pool") { 3 } else { 2 });
}
