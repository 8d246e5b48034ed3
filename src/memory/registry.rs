//! Finds an owner again by the address of its memory.
//!
//! Arrow and DLPack keep a custom owner alive but never show it again. So an owner enters this
//! table, weakly, when its memory first leaves the crate, and removes itself before it frees.
//! No owner is dropped under a shard's lock, since that runs the user's code and takes the lock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use hashbrown::HashTable;
use spin::mutex::{SpinMutex, SpinMutexGuard};
use spin::relax::Yield;

use super::fork;
use super::owner::Owner;

const SHARD_BITS: u32 = 8;

/// Borrowed memory can be wrapped any number of times. Only this many of the wrappers at one
/// address are entered, which keeps every operation's cost constant.
const MAX_AT_ONE_ADDRESS: usize = 8;

struct Entry {
    address: usize,
    owner: Weak<Owner>,
}

/// A few entries lie beside the lock, so a program with few live buffers never allocates here.
pub(super) struct Shard {
    near: [Option<Entry>; 4],
    far: HashTable<Entry>,
}

/// Aligned so that two shards never share a pair of cache lines.
///
/// The lock is held for a few nanoseconds and is rarely contended, so a waiter yields and does not sleep. That
/// makes unlocking a plain store, where a `Mutex` needs a second atomic operation to look for sleepers.
#[repr(align(128))]
struct Slot(SpinMutex<Shard, Yield>);

static SHARDS: [Slot; 1 << SHARD_BITS] =
    [const { Slot(SpinMutex::new(Shard { near: [const { None }; 4], far: HashTable::new() })) };
        1 << SHARD_BITS];

/// Folds a wide product, so that every bit of the hash depends on the address' middle bits.
#[inline]
fn hash(address: usize) -> u64 {
    let product = u128::from(address as u64) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

#[inline]
fn lock(address: usize) -> SpinMutexGuard<'static, Shard, Yield> {
    fork::install_handlers::<Shard>();
    // The table inside uses the lowest bits and the highest seven.
    let index = (hash(address) >> (57 - SHARD_BITS)) as usize % SHARDS.len();
    SHARDS[index].0.lock()
}

impl fork::ForkLocks for Shard {
    #[inline]
    fn installed() -> &'static AtomicBool {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        &INSTALLED
    }

    /// Always in the same order.
    fn lock_all() -> Box<dyn std::any::Any> {
        Box::new(SHARDS.iter().map(|slot| slot.0.lock()).collect::<Vec<_>>())
    }
}

impl Shard {
    #[inline(always)]
    fn for_each_at<'a>(&'a self, address: usize, mut visit: impl FnMut(&'a Entry)) {
        for entry in self.near.iter().flatten().filter(|entry| entry.address == address) {
            visit(entry);
        }
        if !self.far.is_empty() {
            self.far
                .iter_hash(hash(address))
                .filter(|entry| entry.address == address)
                .for_each(visit);
        }
    }

    #[inline]
    fn remove(&mut self, owner: &Owner) {
        owner.registered.store(false, Ordering::Release);
        let is_it = |entry: &Entry| std::ptr::eq(entry.owner.as_ptr(), owner);
        if let Some(slot) = self.near.iter_mut().find(|slot| slot.as_ref().is_some_and(is_it)) {
            *slot = None;
        } else if let Ok(entry) = self.far.find_entry(hash(owner.base.get().addr()), is_it) {
            entry.remove();
            // Give memory back, though not so eagerly that the next insertion takes it again.
            if self.far.num_buckets() > 16.max(self.far.len() * 8) {
                self.far.shrink_to(self.far.len() * 2, |entry| hash(entry.address));
            }
        }
    }
}

#[inline]
pub(super) fn insert(owner: &Arc<Owner>) {
    let address = owner.base.get().addr();
    let mut shard = lock(address);
    let mut rivals = 0;
    if !owner.is_exclusive() {
        shard.for_each_at(address, |_| rivals += 1);
    }
    if rivals >= MAX_AT_ONE_ADDRESS || owner.registered.load(Ordering::Relaxed) {
        return;
    }
    let entry = Entry { address, owner: Arc::downgrade(owner) };
    // The newest entry is the likeliest to be asked for, so it is an older one that moves out.
    let slot = shard.near.iter().position(Option::is_none).unwrap_or(0);
    if let Some(older) = shard.near[slot].replace(entry) {
        shard.far.insert_unique(hash(older.address), older, |entry| hash(entry.address));
    }
    owner.registered.store(true, Ordering::Release);
}

pub(super) fn remove(owner: &Owner) {
    lock(owner.base.get().addr()).remove(owner);
}

/// Makes the owners at `address` unfindable for as long as they are shared.
pub(super) fn forget(address: usize) {
    let mut shard = lock(address);
    let is_there = |entry: &Entry| entry.address == address;
    shard.near.iter_mut().for_each(|slot| _ = slot.take_if(|entry| is_there(entry)));
    while let Ok(entry) = shard.far.find_entry(hash(address), is_there) {
        entry.remove();
    }
}

/// Under the lock nobody can be upgrading the entry, so a count of one stays one.
#[inline]
pub(super) fn remove_if_unique(owner: &Arc<Owner>) -> bool {
    let (mut shard, is_unique) = (lock(owner.base.get().addr()), owner.is_unique());
    if is_unique {
        shard.remove(owner);
    }
    is_unique
}

/// The owner at `address` that `fits`, in place of `wrapper`, which comes back if there is none.
#[inline]
pub(super) fn find_owner<W>(
    wrapper: W,
    address: usize,
    fits: impl Fn(&Owner) -> bool,
) -> Result<Arc<Owner>, W> {
    let (mut first, mut count, shard) = (None, 0, lock(address));
    shard.for_each_at(address, |entry| (first, count) = (Some(entry), count + 1));
    if count <= 1 {
        let only = first.and_then(|entry| entry.owner.upgrade());
        drop(shard);
        return only.filter(|owner| fits(owner)).ok_or(wrapper);
    }
    let mut rivals = Vec::new();
    shard.for_each_at(address, |entry| rivals.extend(entry.owner.upgrade()));
    drop(shard);
    rivals.retain(|owner| fits(owner));
    if rivals.is_empty() { Err(wrapper) } else { Ok(choose(wrapper, &rivals)) }
}

/// Several owners lend the same memory, and any of them keeps it alive. The one that `wrapper`
/// holds is the one that loses a holder when it is dropped.
#[cold]
fn choose<W>(wrapper: W, owners: &[Arc<Owner>]) -> Arc<Owner> {
    let before: Vec<usize> = owners.iter().map(Arc::strong_count).collect();
    drop(wrapper);
    let released =
        owners.iter().zip(before).find(|(owner, before)| Arc::strong_count(owner) < *before);
    Arc::clone(released.map_or(&owners[0], |(owner, _)| owner))
}
