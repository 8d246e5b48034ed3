//! The stand-in's memory, streams and events, and running what is queued.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;

use crate::{CURRENT, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, OUT_OF_MEMORY, Outcome};

const FRESH: u8 = 0xCD;
const FREED: u8 = 0xDD;

unsafe extern "C" {
    fn mmap(at: usize, len: usize, protection: i32, flags: i32, file: i32, offset: i64) -> usize;
    fn madvise(at: usize, len: usize, advice: i32) -> i32;
    fn run_kernel(
        kernel: i32,
        argument: *const c_void,
        blocks: u32,
        memory: *const [usize; 3],
        count: usize,
        watcher: Option<extern "C" fn(u32, u32, u64, u32, bool)>,
    ) -> i64;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    Pinned,
    Managed,
}

#[derive(Clone, Copy)]
pub struct Memory {
    pub len: usize,
    /// Where the bytes really are. For host memory that is its address.
    backing: usize,
    pub kind: Kind,
    pub context: usize,
}

/// Where a call expects a range to be.
#[derive(Clone, Copy)]
pub enum Side {
    Anywhere,
    Host,
    /// Where the device of this context can reach it.
    Device(usize),
}

pub enum Work {
    Copy { to: usize, from: usize, len: usize },
    Write { to: usize, bytes: Vec<u8> },
    Kernel { kernel: i32, argument: Vec<u64>, blocks: u32 },
    Wait(Point),
}

/// A stream, and how much of its work has to have run.
pub type Point = (usize, u64);

#[derive(Default)]
pub struct Stream {
    pub context: usize,
    pub queue: VecDeque<Work>,
    pub done: u64,
}

#[derive(Default)]
pub struct Devices {
    pub live: BTreeMap<usize, Memory>,
    freed: BTreeMap<usize, Memory>,
    /// What is left of the latest mappings for small blocks: of real bytes, and of device addresses.
    spare: [std::ops::Range<usize>; 2],
    /// The most bytes that may be live, unless it is 0.
    pub capacity: usize,
    pub streams: BTreeMap<usize, Stream>,
    /// Each one's context, and the work that it follows.
    pub events: BTreeMap<usize, (usize, Vec<Point>)>,
    pub downloaded: u64,
    pub instructions: u64,
    /// Whether `warps` is told of each access.
    pub is_watched: bool,
    pub violations: u64,
}

pub fn context() -> Outcome<usize> {
    Some(CURRENT.get()).filter(|&context| context != 0).ok_or(INVALID_CONTEXT)
}

fn find_in(memory: &BTreeMap<usize, Memory>, address: usize) -> Option<(usize, Memory)> {
    let (&base, &memory) = memory.range(..=address).next_back()?;
    (address < base + memory.len).then_some((address - base, memory))
}

impl Devices {
    /// 0 and 1 are the current context's default stream, and 2 its per-thread one.
    pub fn stream(&mut self, handle: usize) -> Outcome<usize> {
        if handle > 2 {
            return self.streams.contains_key(&handle).then_some(handle).ok_or(INVALID_HANDLE);
        }
        let context = context()?;
        let key = context * 16 + handle.max(1);
        self.streams.entry(key).or_insert_with(|| Stream { context, ..Stream::default() });
        Ok(key)
    }

    pub fn end(&self, stream: usize) -> Point {
        (stream, self.streams[&stream].done + self.streams[&stream].queue.len() as u64)
    }

    /// The ends of all streams that have work, in one context or in any.
    pub fn ends(&self, context: Option<usize>) -> Vec<Point> {
        let is_busy = |stream: &Stream| {
            !stream.queue.is_empty() && context.is_none_or(|it| stream.context == it)
        };
        self.streams
            .iter()
            .filter(|(_, stream)| is_busy(stream))
            .map(|(&id, _)| self.end(id))
            .collect()
    }

    /// A stream takes work only while its own context is current.
    pub fn push(&mut self, stream: usize, work: Work) -> Outcome {
        let (id, current) = (self.stream(stream)?, context()?);
        let stream =
            self.streams.get_mut(&id).filter(|it| it.context == current).ok_or(INVALID_CONTEXT)?;
        stream.queue.push_back(work);
        Ok(())
    }

    pub unsafe fn run(&mut self, (id, until): Point) {
        while let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.done < until) {
            stream.done += 1;
            let context = stream.context;
            match stream.queue.pop_front().unwrap() {
                Work::Wait(point) => self.run(point),
                Work::Copy { to, from, len } => self.resolve(to).copy_from(self.resolve(from), len),
                Work::Write { to, bytes } => {
                    self.resolve(to).copy_from(bytes.as_ptr(), bytes.len())
                }
                Work::Kernel { kernel, argument, blocks } => {
                    let reached = self
                        .live
                        .iter()
                        .filter(|(_, it)| it.kind != Kind::Device || it.context == context);
                    let memory: Vec<_> =
                        reached.map(|(&address, it)| [address, it.len, it.backing]).collect();
                    let ran = run_kernel(
                        kernel,
                        argument.as_ptr().cast(),
                        blocks,
                        memory.as_ptr(),
                        memory.len(),
                        self.is_watched.then_some(crate::warps::watch),
                    );
                    self.violations += u64::from(ran < 0);
                    self.instructions += ran.max(0) as u64;
                }
            }
        }
    }

    pub unsafe fn run_all(&mut self, context: Option<usize>) {
        self.ends(context).into_iter().for_each(|end| self.run(end));
    }

    /// An address's offset in its live block.
    pub fn find(&self, address: usize) -> Option<(usize, Memory)> {
        find_in(&self.live, address)
    }

    fn resolve(&mut self, address: usize) -> *mut u8 {
        let freed = find_in(&self.freed, address);
        self.violations += u64::from(freed.is_some());
        self.find(address).or(freed).map_or(address, |(offset, memory)| memory.backing + offset)
            as *mut u8
    }

    /// Checks that a range is inside one live allocation, or pageable where the host may be.
    pub fn check(&self, address: usize, len: usize, side: Side) -> Outcome {
        let is_valid = match (self.find(address), side) {
            (Some((offset, memory)), _) if offset + len > memory.len => false,
            (Some((_, memory)), Side::Host) => memory.kind != Kind::Device,
            (Some((_, memory)), Side::Device(context)) => {
                memory.kind != Kind::Device || memory.context == context
            }
            (Some(_), Side::Anywhere) => true,
            (None, side) => {
                !matches!(side, Side::Device(_)) && find_in(&self.freed, address).is_none()
            }
        };
        if is_valid && len > 0 { Ok(()) } else { Err(INVALID_VALUE) }
    }

    pub unsafe fn copy(
        &mut self,
        stream: usize,
        to: (usize, Side),
        from: (usize, Side),
        len: usize,
    ) -> Outcome {
        self.check(to.0, len, to.1)?;
        self.check(from.0, len, from.1)?;
        let (to, from) = (to.0, from.0);
        let is_on_device =
            |address| self.find(address).is_some_and(|(_, it)| it.kind == Kind::Device);
        if is_on_device(from) && !is_on_device(to) {
            self.downloaded += len as u64;
        }
        let work = match self.find(from) {
            Some(_) => Work::Copy { to, from, len },
            None => Work::Write {
                to,
                bytes: std::slice::from_raw_parts(from as *const u8, len).to_vec(),
            },
        };
        self.push(stream, work)
    }

    /// Addresses are never used again, so that a late access is always noticed. A gap follows each block.
    unsafe fn addresses(&mut self, len: usize, is_real: bool) -> usize {
        const SMALL_BLOCKS: usize = 16 << 20;
        let map = |len| mmap(0, len, if is_real { 3 } else { 0 }, 0x4022, -1, 0);
        let (room, spare) =
            (len.next_multiple_of(256) + 256, &mut self.spare[usize::from(!is_real)]);
        if room > SMALL_BLOCKS / 16 {
            return map(room);
        }
        if spare.len() < room {
            let start = map(SMALL_BLOCKS);
            *spare = start..start + SMALL_BLOCKS;
        }
        spare.start += room;
        spare.start - room
    }

    pub unsafe fn allocate(&mut self, out: *mut usize, len: usize, kind: Kind) -> Outcome {
        let context = context()?;
        let live = || self.live.values().map(|memory| memory.len).sum::<usize>();
        match len {
            0 => return Err(INVALID_VALUE),
            0x4000_0000.. => return Err(OUT_OF_MEMORY),
            _ if self.capacity > 0 && live() + len > self.capacity => return Err(OUT_OF_MEMORY),
            _ => {}
        }
        let backing = self.addresses(len, true);
        (backing as *mut u8).write_bytes(FRESH, len);
        *out = if kind == Kind::Device { self.addresses(len, false) } else { backing };
        self.live.insert(*out, Memory { len, backing, kind, context });
        Ok(())
    }

    /// Pinned memory has a function of its own for this, and each refuses the other's.
    pub unsafe fn free(&mut self, address: usize, is_pinned: bool) -> Outcome {
        context()?;
        let memory = *self
            .live
            .get(&address)
            .filter(|it| (it.kind == Kind::Pinned) == is_pinned)
            .ok_or(INVALID_VALUE)?;
        self.freed.extend(self.live.remove_entry(&address));
        if memory.len > 1 << 20 {
            const GIVE_BACK: i32 = 4;
            madvise(memory.backing, memory.len, GIVE_BACK);
        } else {
            (memory.backing as *mut u8).write_bytes(FREED, memory.len);
        }
        Ok(())
    }

    pub fn event(&self, event: usize) -> Outcome<Vec<Point>> {
        Ok(self.events.get(&event).ok_or(INVALID_HANDLE)?.1.clone())
    }

    /// An event can be recorded only in its own context.
    pub fn record(&mut self, event: usize, context: usize, points: Vec<Point>) -> Outcome {
        self.events.get_mut(&event).filter(|event| event.0 == context).ok_or(INVALID_HANDLE)?.1 =
            points;
        Ok(())
    }
}
