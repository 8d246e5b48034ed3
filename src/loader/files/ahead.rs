//! Which blocks of a store's files the coming rows need, and reading from those.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::fetch::{Block, Fetcher};
use super::handle::{Extent, Ranges};
use super::store::{Nearby, Object};
use crate::error::Result;
use crate::loader::order::{FragmentRows, share};

/// An extent is fetched and freed in blocks of this size.
const BLOCK: u64 = 1 << 20;

/// A fragment's file, number of rows, and rising extents.
pub(super) type Whereabouts = (Arc<Object>, usize, Vec<Extent>);

/// One reader's way through an extent.
struct Track {
    extent: Extent,
    /// The start of the first block that has been neither planned nor passed.
    next: u64,
    planned: VecDeque<Arc<Block>>,
    /// Those of the last read.
    current: Vec<Arc<Block>>,
}

impl Track {
    fn block_at(&self, byte: u64) -> Range<u64> {
        let Range { start, end } = self.extent.bytes;
        let first = start + (byte - start) / BLOCK * BLOCK;
        first..end.min(first + BLOCK)
    }

    /// The blocks up to those of `rows`, among `all` rows, that have not been planned.
    fn advance(&mut self, rows: &Range<usize>, all: usize) -> Vec<Range<u64>> {
        let Extent { bytes, pages } = &self.extent;
        let page = |index: usize| {
            pages.get(index).map_or(bytes.end, |it| it.1.clamp(bytes.start, bytes.end))
        };
        let (mut skipped, end) = match pages.partition_point(|it| it.0 <= rows.start) {
            // Earlier pages have to be walked, and the last one may reach past an even share.
            0 => (
                0..0,
                bytes.start
                    + share((bytes.end - bytes.start) as usize, rows.end, all) as u64
                    + BLOCK,
            ),
            count => (page(0)..page(count - 1), page(pages.partition_point(|it| it.0 < rows.end))),
        };
        // Pages that an index passes over are not read, but the dictionary before them is.
        skipped.end = if self.next == bytes.start { skipped.end } else { 0 };
        let mut blocks = Vec::new();
        while self.next < end.min(bytes.end) {
            let block = self.block_at(self.next);
            self.next = block.end;
            blocks
                .extend((block.start < skipped.start || block.end > skipped.end).then_some(block));
        }
        blocks
    }
}

/// One reader's way through a fragment.
struct Route {
    object: Arc<Object>,
    rows: usize,
    tracks: Mutex<Vec<Track>>,
}

/// A route, and a hold on it until its reader takes it.
type Planned = (Weak<Route>, Option<Arc<Route>>);

#[derive(Default)]
struct Plan {
    /// By their fragment and the row at which they end.
    routes: HashMap<(usize, usize), Planned>,
    /// By their fragment and range, since several readers may need one.
    blocks: HashMap<(usize, Range<u64>), Weak<Block>>,
    unsent: Vec<Arc<Block>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One pass over a store's files.
pub(super) struct ReadAhead {
    fetcher: Fetcher,
    /// Locked from the making of a block until that has been sent.
    plan: Mutex<Plan>,
}

impl ReadAhead {
    pub(super) fn new(has_threads: bool, most_ahead: u64) -> Arc<Self> {
        Arc::new(Self { fetcher: Fetcher::new(has_threads, most_ahead), plan: Mutex::default() })
    }

    /// See `Reader::expect`. Many windows are planned at once, so that neighbouring blocks become one read.
    /// A fragment that cannot be found is left to its reader, which reports that.
    pub(super) fn expect(
        &self,
        urgent: usize,
        windows: &mut dyn Iterator<Item = Vec<FragmentRows>>,
        find: impl Fn(usize) -> Result<Whereabouts>,
    ) {
        if urgent == 0 && self.fetcher.planned() > self.fetcher.most_ahead() / 2 {
            return;
        }
        let mut plan = lock(&self.plan);
        for count in 0.. {
            let is_wanted = count < urgent || self.fetcher.planned() < self.fetcher.most_ahead();
            let Some(parts) = is_wanted.then(|| windows.next()).flatten() else { break };
            if count == 0 {
                plan.routes.retain(|_, (route, _)| route.strong_count() > 0);
                plan.blocks.retain(|_, block| block.strong_count() > 0);
            }
            parts.iter().for_each(|part| _ = self.extend(&mut plan, part, &find));
        }
        self.fetcher.send(std::mem::take(&mut plan.unsent));
    }

    /// Plans the blocks of `part`.
    fn extend(
        &self,
        plan: &mut Plan,
        part: &FragmentRows,
        find: impl Fn(usize) -> Result<Whereabouts>,
    ) -> Result<Arc<Route>> {
        let key = (part.fragment, part.end);
        let route = match plan.routes.get(&key).and_then(|(route, _)| route.upgrade()) {
            Some(route) => route,
            None => {
                let (object, rows, extents) = find(part.fragment)?;
                let track = |extent: Extent| Track {
                    next: extent.bytes.start,
                    extent,
                    planned: VecDeque::new(),
                    current: Vec::new(),
                };
                let tracks = Mutex::new(extents.into_iter().map(track).collect());
                let route = Arc::new(Route { object, rows, tracks });
                plan.routes.insert(key, (Arc::downgrade(&route), Some(Arc::clone(&route))));
                route
            }
        };
        let (mut tracks, mut needed) = (lock(&route.tracks), Vec::new());
        for (index, track) in tracks.iter_mut().enumerate() {
            let blocks = track.advance(&part.rows, route.rows);
            let turn = |number| share(1 << 20, number, blocks.len());
            needed.extend(
                blocks.iter().enumerate().map(|(it, bytes)| (turn(it), index, bytes.clone())),
            );
        }
        // Columns are read side by side.
        needed.sort_by_key(|(turn, ..)| *turn);
        for (_, index, bytes) in needed {
            tracks[index].planned.push_back(self.block(plan, part.fragment, &route.object, bytes));
        }
        drop(tracks);
        Ok(route)
    }

    fn block(
        &self,
        plan: &mut Plan,
        fragment: usize,
        object: &Arc<Object>,
        bytes: Range<u64>,
    ) -> Arc<Block> {
        let known = plan.blocks.entry((fragment, bytes.clone())).or_default();
        known.upgrade().unwrap_or_else(|| {
            let block = self.fetcher.block(object, bytes);
            *known = Arc::downgrade(&block);
            plan.unsent.push(Arc::clone(&block));
            block
        })
    }

    /// The bytes for a reader of these `rows`.
    pub(super) fn open(
        self: &Arc<Self>,
        fragment: usize,
        rows: Range<usize>,
        find: impl Fn(usize) -> Result<Whereabouts>,
    ) -> Result<impl Ranges + 'static> {
        let first =
            FragmentRows { fragment, rows: rows.start..rows.start + 1, lane: 0, end: rows.end };
        let mut plan = lock(&self.plan);
        let route = self.extend(&mut plan, &first, find)?;
        plan.routes.entry((fragment, rows.end)).and_modify(|(_, held)| *held = None);
        self.fetcher.send(std::mem::take(&mut plan.unsent));
        let elsewhere = Nearby::new(Arc::clone(&route.object));
        Ok(RouteReader { ahead: Arc::clone(self), fragment, route, elsewhere })
    }
}

struct RouteReader {
    ahead: Arc<ReadAhead>,
    fragment: usize,
    route: Arc<Route>,
    elsewhere: Nearby,
}

impl RouteReader {
    /// The blocks that hold `wanted`, if one extent does. Earlier ones are let go of.
    fn blocks(&self, wanted: Range<u64>) -> Option<Vec<Arc<Block>>> {
        let (mut plan, mut tracks) = (lock(&self.ahead.plan), lock(&self.route.tracks));
        let index =
            tracks.partition_point(|it| it.extent.bytes.start <= wanted.start).checked_sub(1)?;
        let track = Some(&mut tracks[index]).filter(|it| wanted.end <= it.extent.bytes.end)?;
        let (mut blocks, mut start) = (Vec::new(), wanted.start);
        while start < wanted.end {
            let bytes = track.block_at(start);
            (start, track.next) = (bytes.end, track.next.max(bytes.end));
            blocks.push(self.ahead.block(&mut plan, self.fragment, &self.route.object, bytes));
        }
        let passed = track.planned.partition_point(|it| it.bytes.start < wanted.end);
        track.planned.drain(..passed);
        track.current.clone_from(&blocks);
        if !plan.unsent.is_empty() {
            self.ahead.fetcher.send(std::mem::take(&mut plan.unsent));
        }
        Some(blocks)
    }
}

impl Ranges for RouteReader {
    fn append(&self, start: u64, len: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let end = start + len as u64;
        let Some(blocks) = self.blocks(start..end) else {
            return self.elsewhere.append(start, len, bytes);
        };
        blocks.iter().try_for_each(|block| {
            let [from, to] = [start, end]
                .map(|it| it.clamp(block.bytes.start, block.bytes.end) - block.bytes.start);
            self.ahead
                .fetcher
                .wait(block)
                .map(|own| bytes.extend_from_slice(&own[from as usize..to as usize]))
        })
    }
}
