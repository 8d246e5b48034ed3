//! What a tensor library needs for its own storage: allocators, writable owners, blocks and arrays.

mod common;

use std::sync::{Arc, Mutex};

use arrow_device::{
    AlignedAllocator, Allocator, Block, DType, Device, DeviceBuffer, Error, Layout, OwnerKind,
    Pool, Request, Tensor, VecAllocator,
};
use common::Counter;

fn through_arrow(buffer: DeviceBuffer) -> DeviceBuffer {
    buffer.into_arrow().unwrap().into()
}

fn floats(len: usize) -> Request {
    Request::new(&[len], DType::F32, Device::Cpu).unwrap()
}

#[test]
fn a_vec_keeps_its_latest_allocator_and_still_comes_back() {
    let pools: [Arc<dyn Allocator>; 2] = [(); 2].map(|()| Arc::new(Pool::new(1 << 20)) as _);
    let mut values = Vec::with_capacity(9);
    values.extend([1_i32, 2, 3]);
    let before = (values.as_ptr(), values.capacity());
    let buffer = through_arrow(DeviceBuffer::from_vec(values).with_allocator(pools[0].clone()));
    let first = buffer.allocator().unwrap();
    let mut copy = buffer.clone().with_allocator(pools[1].clone());
    copy.make_mut::<i32>().unwrap().fill(0);
    assert!(Arc::ptr_eq(first, &pools[0]) && Arc::ptr_eq(copy.allocator().unwrap(), &pools[1]));
    assert_eq!(copy.owner_kind(), OwnerKind::Allocator);

    let buffer = buffer.with_allocator(Arc::new(VecAllocator::new()));
    assert_eq!(Arc::strong_count(&pools[0]), 1);
    let values = buffer.into_vec::<i32>().unwrap();
    assert_eq!(((values.as_ptr(), values.capacity()), values), (before, vec![1, 2, 3]));
    drop(copy);
    assert!(pools.iter().all(|pool| Arc::strong_count(pool) == 1));
}

/// Its values lie inside it, so they move when it does.
#[derive(Debug)]
struct Inline {
    values: [u32; 4],
    loans: usize,
    drops: Counter,
}

impl AsMut<[u32]> for Inline {
    fn as_mut(&mut self) -> &mut [u32] {
        self.loans += 1;
        &mut self.values
    }
}

impl Drop for Inline {
    fn drop(&mut self) {
        self.drops.bump();
    }
}

#[test]
fn a_writable_owner_lends_once_at_its_final_address() {
    let drops = Counter::default();
    let inline =
        || DeviceBuffer::from_owner_mut(Inline { values: [0; 4], loans: 0, drops: drops.clone() });
    let mut buffer = through_arrow(inline());
    let other = buffer.clone();
    assert_error!(buffer.as_mut_slice::<u32>(), Error::Shared);
    let buffer = buffer.into_owner::<Inline>().unwrap_err().into_inner();
    drop(other);
    let buffer = buffer.into_owner::<Mutex<Inline>>().unwrap_err().into_inner();
    let mut buffer = buffer.into_vec::<u32>().unwrap_err().into_inner();
    buffer.as_mut_slice::<u32>().unwrap().copy_from_slice(&[1, 2, 3, 4]);
    let owner: Inline =
        buffer.slice(4..).map(|part| (drop(buffer), part).1).unwrap().into_owner().unwrap();
    assert_eq!((owner.values, owner.loans, drops.get()), ([1, 2, 3, 4], 1, 0));
    drop(inline());
    assert_eq!(drops.get(), 1);
}

#[test]
fn a_box_and_a_map_are_written_through_a_tensor_and_come_back() {
    fn fill<O: AsMut<[u8]> + Send + Sync + 'static>(mut owner: O) {
        let pointer = owner.as_mut().as_ptr();
        let tensor = Tensor::new(
            DeviceBuffer::from_owner_mut(owner),
            DType::U8,
            Layout::row_major(&[2, 3]).unwrap(),
        );
        let (field, array) = tensor.unwrap().into_arrow("x").unwrap();
        let dlpack = Tensor::from_arrow(&field, array).unwrap().into_dlpack().unwrap();
        // SAFETY: our own export.
        let mut tensor = unsafe { Tensor::from_dlpack(dlpack) }.unwrap();
        tensor.as_mut_slice::<u8>().unwrap().fill(7);
        let mut owner: O = tensor.into_owner().unwrap();
        assert_eq!((owner.as_mut().as_ptr(), &*owner.as_mut()), (pointer, &[7; 6][..]));
    }
    fill(Box::<[u8]>::from([0; 6]));
    fill(memmap2::MmapMut::map_anon(6).unwrap());
    let empty = DeviceBuffer::from_owner_mut(Box::<[f32]>::default());
    assert!(empty.into_owner::<Box<[f32]>>().unwrap().is_empty());
}

#[test]
fn a_block_comes_back_whole_and_is_released_once() {
    let pool = Arc::new(Pool::new(1 << 20));
    let mut block = Block::allocate(&floats(16), pool.clone()).unwrap();
    let pointer = block.as_mut_ptr();
    let buffer = through_arrow(block.into_zeroed().unwrap());
    let rejected = buffer.slice(8..).unwrap().into_block().unwrap_err();
    assert!(matches!(rejected.error(), Error::Shared));
    drop(buffer);
    let mut block = rejected.into_inner().into_block().unwrap();
    assert_eq!((block.as_mut_ptr(), block.len(), pool.stats().used_bytes), (pointer, 64, 64));

    block.as_uninit_mut().unwrap().fill(std::mem::MaybeUninit::new(1));
    let buffer = block.into_zeroed().unwrap();
    assert!(buffer.allocator().is_some() && buffer.as_slice::<u8>().unwrap() == [0; 64]);
    drop(buffer);
    assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (0, 64));
    assert_error!(DeviceBuffer::from_owner([1_u8]).into_block(), Error::WrongOwner { .. });
}

#[test]
fn a_hooked_block_becomes_a_vec_and_its_hooks_get_another_of_its_size() {
    let (kept, outer) = (Arc::new(Mutex::new(Vec::new())), Counter::default());
    let (cache, released) = (kept.clone(), outer.callback());
    let mut block = VecAllocator::new().allocate(&floats(5)).unwrap();
    let pointer = block.as_mut_ptr();
    let block =
        block.on_release(move |block| cache.lock().unwrap().push(block)).on_release(|mut block| {
            block.as_uninit_mut().unwrap().fill(std::mem::MaybeUninit::new(0xff));
            released();
        });
    let buffer = through_arrow(block.into_zeroed().unwrap());
    let buffer = buffer.into_vec::<u8>().unwrap_err().into_inner();
    assert_eq!((buffer.owner_kind(), outer.get()), (OwnerKind::Allocator, 0));

    let values = buffer.into_vec::<f32>().unwrap();
    assert_eq!(
        (values.as_ptr(), values.capacity(), outer.get()),
        (pointer.cast_const().cast(), 5, 1)
    );
    let mut other = kept.lock().unwrap().pop().unwrap();
    assert!(other.len() == 20 && other.as_mut_ptr() != pointer && values == [0.0; 5]);
}

#[test]
fn into_vec_or_copy_leaves_a_hook_its_own_block() {
    let (sender, released) = std::sync::mpsc::channel();
    let mut block = VecAllocator::new().allocate(&floats(5)).unwrap();
    let address = block.as_mut_ptr().addr();
    let block = block.on_release(move |mut block| sender.send(block.as_mut_ptr().addr()).unwrap());
    let values = block.into_zeroed().unwrap().into_vec_or_copy::<f32>().unwrap();
    assert!(released.try_recv() == Ok(address) && values.as_ptr().addr() != address);
}

#[test]
fn a_pools_or_an_aligned_block_never_becomes_a_vec() {
    let pool = Pool::with_source(1 << 20, Arc::new(VecAllocator::new()));
    for allocator in [&pool as &dyn Allocator, &AlignedAllocator::new(4).unwrap()] {
        let buffer =
            allocator.allocate(&floats(16)).unwrap().on_release(drop).into_zeroed().unwrap();
        assert_error!(buffer.into_vec::<f32>(), Error::WrongOwner { .. });
    }
}

#[test]
fn arrays_become_one_more_axis_and_come_back() {
    let mut pixels = Vec::with_capacity(7);
    pixels.extend((0..6_u8).map(|it| [it, 0, 9]));
    let (before, expected) = ((pixels.as_ptr(), pixels.capacity()), pixels.clone());
    let pixels = Tensor::from_vec_of_arrays(pixels, &[2, 2]).unwrap_err().into_inner();
    let (field, array) =
        Tensor::from_vec_of_arrays(pixels, &[2, 3]).unwrap().into_arrow("x").unwrap();
    let tensor = Tensor::from_arrow(&field, array).unwrap();
    assert_eq!(
        (tensor.shape(), tensor.view::<u8>().unwrap().get(&[1, 1, 0])),
        (&[2, 3, 3][..], Some(&4))
    );
    assert_error!(tensor.clone().into_vec_of_arrays::<u8, 3>(), Error::Shared);
    assert_error!(tensor.clone().into_vec_of_arrays::<i8, 3>(), Error::WrongDType { .. });
    assert_error!(tensor.clone().into_vec_of_arrays::<u8, 9>(), Error::WrongShape { .. });
    let pixels = tensor.into_vec_of_arrays::<u8, 3>().unwrap();
    assert_eq!(((pixels.as_ptr(), pixels.capacity()), pixels), (before, expected));

    let mut odd = Vec::with_capacity(5);
    odd.extend([true, false, true, true]);
    let rejected =
        Tensor::from_vec(odd, &[2, 2]).unwrap().into_vec_of_arrays::<bool, 2>().unwrap_err();
    assert!(matches!(rejected.error(), Error::AllocationLayout { .. }));
    assert_eq!(rejected.into_inner().into_vec::<bool>().unwrap().capacity(), 5);
    let bytes = Tensor::from_vec_of_arrays(vec![[1_u8, 2]], &[1])
        .unwrap()
        .reinterpret(DType::Bool)
        .unwrap();
    assert_error!(bytes.into_vec_of_arrays::<bool, 2>(), Error::InvalidValue { index: 1, .. });
    assert!(
        Tensor::from_vec_of_arrays(Vec::<[f32; 2]>::new(), &[0])
            .unwrap()
            .into_vec_of_arrays::<f32, 2>()
            .unwrap()
            .is_empty()
    );
}
