//! Measuring and padding lists of single values, such as tokens, a tile of rows at a time.

use std::ops::Range;

use super::rows::Pass;
use super::tile::{SPANS, Tile, VALUES, filled};
use crate::column::input::{Chunk, Selection};
use crate::column::job::Content;
use crate::column::padding::{PadOptions, Side};
use crate::column::schema::{Encoding, Link};
use crate::column::walk::Tree;
use crate::error::Result;
use crate::kernel::ragged::{self, SHORT};
use crate::kernel::{Out, gather};

/// The lists of a tile's spans.
struct Lists<'a, 't> {
    items: Tree<'a>,
    /// The first item of each list, and its length.
    bounds: &'t mut [[usize; 2]],
    chunks: &'t [usize],
}

impl<'a> Pass<'a> {
    /// Visits `rows` in parts of at most `most`, each with its lists unless a fault or the layout rules that out.
    fn for_each_tile(
        self,
        rows: &Selection<'_>,
        most: usize,
        mut visit: impl FnMut(Selection<'_>, Option<Lists<'a, '_>>) -> Result<()>,
    ) -> Result<()> {
        let input = self.column.input();
        Tile::with(|tile| match rows {
            Selection::Range(rows) => input.parts(rows.clone()).try_for_each(|(chunk, own)| {
                let (tree, start) =
                    (Tree::One(input.chunks()[chunk].rows()), input.starts()[chunk]);
                own.clone().step_by(most).try_for_each(|first| {
                    let end = own.end.min(first + most);
                    tile.spans.set(first..end);
                    visit(Selection::Range(start + first..start + end), Lists::find(tree, tile))
                })
            }),
            Selection::Picks(picks) => picks.chunks(most).try_for_each(|picks| {
                let tree =
                    self.column.tree().inspect(|&tree| self.choose(tree, picks, &mut tile.spans));
                visit(Selection::Picks(picks), tree.and_then(|tree| Lists::find(tree, tile)))
            }),
        })
    }

    /// The greatest length among `rows` that `padding` allows. Parts that have others go to `walk`.
    pub(super) fn longest_list(
        self,
        rows: &Selection<'_>,
        padding: &PadOptions,
        mut walk: impl FnMut(&Selection<'_>) -> Result<()>,
    ) -> Result<usize> {
        let mut longest = 0;
        // Without offsets, a few bytes can describe billions of rows.
        let has_offsets =
            |chunk: &Chunk| matches!(Tree::One(chunk.rows()).below(), Some((Link::List(_), _)));
        let input = self.column.input();
        if let Selection::Range(all) = rows
            && !input.parts(all.clone()).all(|(it, _)| has_offsets(&input.chunks()[it]))
        {
            return walk(rows).map(|()| 0);
        }
        self.for_each_tile(rows, SPANS, |rows, lists| {
            match lists.map(|it| it.longest()) {
                Some(len) if padding.fit(0, len, usize::MAX).is_ok() => longest = len.max(longest),
                _ => walk(&rows)?,
            }
            Ok(())
        })?;
        Ok(longest)
    }

    /// Appends `rows`, each padded to `room` items. Parts that have a fault or another layout go to `walk`.
    pub(super) fn pad_lists(
        self,
        rows: &Selection<'_>,
        (padding, room): (&PadOptions, usize),
        out: &mut Out<'_>,
        mut walk: impl FnMut(&Selection<'_>, &mut Out<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_short = room * self.size() <= SHORT;
        self.for_each_tile(
            rows,
            if is_short { SPANS.min(VALUES / room) } else { SPANS },
            |rows, lists| {
                let start = out.position();
                let pad = |lists: Lists<'_, '_>| {
                    let most = padding.fit(0, lists.longest(), room).ok()?.0.len();
                    for [first, len] in lists.bounds.iter_mut().filter(|[_, len]| *len > most) {
                        let (kept, _) = padding.fit(0, *len, room).ok()?;
                        (*first, *len) = (*first + kept.start, kept.len());
                    }
                    let is_before = padding.pads_on() == Side::Left;
                    if is_short {
                        self.pad_short(&lists, room, is_before, out)
                    } else {
                        self.pad_long(&lists, room, is_before, out)
                    }
                };
                if lists.filter(|_| self.column.width(1) == 1).and_then(pad).is_none() {
                    out.rewind(start);
                    walk(&rows, out)?;
                }
                Ok(())
            },
        )
    }

    /// The items of all lists are read end to end, and then spread out.
    fn pad_short(
        self,
        lists: &Lists<'_, '_>,
        room: usize,
        is_before: bool,
        out: &mut Out<'_>,
    ) -> Option<()> {
        let (size, fill) = (self.size(), (self.fill(0)?, is_before));
        let lens = lists.bounds.iter().map(|[_, len]| len * size);
        if self.content == Content::Validity && !lists.have_nulls() {
            ragged::pad(self.isa, lens.map(|len| (&[1; SHORT][..], len)), room, fill, out);
            return Some(());
        }
        let (total, adjacent) = (lens.clone().sum::<usize>(), lists.adjacent());
        Tile::with(|own| {
            let read = |out: &mut Out<'_>| match adjacent {
                _ if total == 0 => Some(()),
                Some(slots) => self.read(lists.items.place(), slots, out).ok(),
                None => Tile::with(|tile| lists.list_items(tile).read(self, lists.items, out)),
            };
            let mut is_read = true;
            let mut items = filled(&mut own.stored, total + SHORT, |out| {
                is_read = read(out).is_some();
                out.push_byte(0, out.remaining());
            })?;
            let rows = lens.map(|len| {
                let own = items;
                items = &items[len..];
                (own, len)
            });
            is_read.then(|| ragged::pad(self.isa, rows, room * size, fill, out))
        })
    }

    fn pad_long(
        self,
        lists: &Lists<'_, '_>,
        room: usize,
        is_before: bool,
        out: &mut Out<'_>,
    ) -> Option<()> {
        let (fill, is_plain, encoding) =
            (self.fill(0)?, !lists.have_nulls(), lists.items.encoding());
        let is_cast = is_plain
            && lists.items.place().is_leaf()
            && self.content == Content::Values
            && matches!(encoding, Encoding::Plain(_));
        let plain = is_cast.then(|| (lists.items.data(), self.column.cast(encoding)));
        let chunk = |index: usize| lists.chunks.get(index).copied();
        for (index, &[first, len]) in lists.bounds.iter().enumerate() {
            out.repeat(fill, if is_before { room - len } else { 0 });
            if let Some((data, cast)) = plain {
                let stored = |index: usize| {
                    let ((bytes, offset), [first, len]) =
                        (data.of(chunk(index).unwrap_or(0)), lists.bounds[index]);
                    if len == 0 {
                        &[]
                    } else {
                        &bytes[(offset + first) * cast.from.size()..][..len * cast.from.size()]
                    }
                };
                if lists
                    .bounds
                    .get(index + 6)
                    .is_some_and(|soon| !(first..first + 8 * room).contains(&soon[0]))
                {
                    gather::prefetch(stored(index + 6));
                }
                cast.run(stored(index), out).then_some(())?;
            } else if is_plain && self.content == Content::Validity {
                out.push_byte(1, len);
            } else {
                let own = chunk(index).map(|it| self.column.input().chunks()[it].rows().items());
                self.read(own.unwrap_or(lists.items.place()), first..first + len, out).ok()?;
            }
            out.repeat(fill, if is_before { 0 } else { room - len });
        }
        Some(())
    }
}

impl<'a, 't> Lists<'a, 't> {
    /// A null list is empty.
    fn find(
        tree: Tree<'a>,
        Tile { spans, integers, stored, flags, .. }: &'t mut Tile,
    ) -> Option<Self> {
        let (Link::List(dtype), items) = tree.below()? else { return None };
        tree.place().level()?.is_plain_list().then_some(())?;
        let (count, offsets) = (spans.starts.len() * spans.len, (tree.data(), dtype));
        let nulls = spans.validity(tree, flags)?;
        spans.integers(offsets, spans.len + 1, stored, integers)?;
        // A sign bit is set unless the offsets rise and end within the items.
        let measure = |own: &mut [usize; 2], [first, end]: [usize; 2], len: usize| {
            *own = [first, end.wrapping_sub(first)];
            first | end | own[1] | len.wrapping_sub(end)
        };
        let signs = if spans.len > 1 {
            // Adjacent lists share their offsets.
            std::mem::swap(integers, &mut spans.starts);
            integers.resize(2 * count, 0);
            let (pairs, len) = (spans.starts.iter().zip(&spans.starts[1..]), items.len(0));
            let pairs = integers.as_chunks_mut().0.iter_mut().zip(pairs);
            pairs.fold(0, |signs, (own, (&first, &end))| signs | measure(own, [first, end], len))
        } else {
            let pairs = integers.as_chunks_mut().0.iter_mut().enumerate();
            pairs.fold(0, |signs, (index, own)| {
                signs | measure(own, *own, items.len(spans.chunk(index)))
            })
        };
        let bounds = integers.as_chunks_mut().0;
        for ([_, len], flag) in bounds.iter_mut().zip(nulls.unwrap_or_default()) {
            *len *= usize::from(*flag);
        }
        (signs.cast_signed() >= 0).then_some(Self { items, bounds, chunks: &spans.chunks })
    }

    /// Whether any item may be null. If none is, their mask needs no look at keys or runs, which reading the values has checked.
    fn have_nulls(&self) -> bool {
        let mut trees =
            std::iter::successors(Some(self.items), |it| it.below().map(|(_, below)| below));
        let is_unknown = |it: Tree<'_>| !it.place().is_leaf() && it.below().is_none();
        self.items.encoding() == Encoding::Null
            || trees.any(|it| it.validity().is_some() || is_unknown(it))
    }

    fn longest(&self) -> usize {
        self.bounds.iter().fold(0, |longest, [_, len]| longest.max(*len))
    }

    /// The slots of all items, if they are one run of one chunk.
    fn adjacent(&self) -> Option<Range<usize>> {
        let (&[start, _], &[last, len]) = self.bounds.first().zip(self.bounds.last())?;
        let pairs = self.bounds.iter().zip(&self.bounds[1..]);
        let is_one = pairs.fold(self.chunks.is_empty(), |all, (&[first, len], next)| {
            all & (first + len == next[0])
        });
        is_one.then_some(start..last + len)
    }

    /// Makes a span of each item.
    fn list_items<'o>(&self, tile: &'o mut Tile) -> &'o mut Tile {
        tile.spans.set(0..1);
        tile.spans.starts.clear();
        self.bounds.iter().for_each(|&[first, len]| tile.spans.starts.extend(first..first + len));
        for (&chunk, &[_, len]) in self.chunks.iter().zip(&*self.bounds) {
            tile.spans.chunks.extend(std::iter::repeat_n(chunk, len));
        }
        tile
    }
}
