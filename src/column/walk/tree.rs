//! The arrays of a column's chunks, depth by depth, for reading many slots in one loop.

use super::Place;
use crate::array::Region;
use crate::column::schema::{Binary, Encoding, Link};

/// One buffer of a chunk's array, and the entry or bit of its slot 0. A bitmap that is missing has no bytes.
pub(crate) type Part<'a> = (&'a [u8], usize);

/// What the chunks' arrays at one depth hold.
#[derive(Clone, Default)]
pub(crate) struct Arrays {
    /// The values, keys or offsets.
    data: Vec<(Option<Region>, usize)>,
    validity: Vec<(Option<Region>, usize)>,
    lens: Vec<usize>,
    has_nulls: bool,
}

/// The arrays of chunks that store their rows alike, from the outermost.
#[derive(Clone)]
pub(crate) struct Chunks(Vec<Arrays>);

impl Chunks {
    pub(crate) fn new<'a>(mut chunks: impl Iterator<Item = Place<'a>> + Clone) -> Option<Self> {
        let first = chunks.clone().next()?;
        let mut depths = vec![Arrays::default(); first.levels.len() + 1];
        let links = |place: Place<'a>| {
            place.levels.iter().map(|it| (it.link, it.axes.clone(), it.tensors.is_some()))
        };
        chunks.try_for_each(|mut place| {
            let is_alike = std::ptr::eq(place.layout, first.layout)
                || (place.layout.encoding == first.layout.encoding
                    && links(place).eq(links(first)));
            for arrays in &mut depths {
                let ((data, offset), validity) = (place.data(), place.validity());
                data.is_none_or(Region::is_readable).then_some(())?;
                arrays.data.push((data.cloned(), offset));
                arrays
                    .validity
                    .push(validity.map_or((None, 0), |(bits, first)| (Some(bits.clone()), *first)));
                arrays.lens.push(place.node.len());
                arrays.has_nulls |= validity.is_some();
                place = place.child().unwrap_or(place);
            }
            is_alike.then_some(())
        })?;
        Some(Self(depths))
    }

    pub(crate) fn arrays(&self) -> &[Arrays] {
        &self.0
    }
}

impl<'a> Place<'a> {
    /// Whether this is the values of a binary type, which have no array of their own.
    fn is_in_bytes(self) -> bool {
        self.is_leaf() && self.leaf().is_bytes()
    }

    fn data(self) -> (Option<&'a Region>, usize) {
        (self.node.buffers().first(), if self.is_in_bytes() { 0 } else { self.node.offset() })
    }

    fn validity(self) -> Option<&'a (Region, usize)> {
        self.node.validity().filter(|_| !self.is_in_bytes())
    }

    /// The array below, unless this level is one that a [`Tree`] does not follow.
    fn child(self) -> Option<Self> {
        let (_, levels) = self.levels.split_first().filter(|(kind, _)| kind.tensors.is_none())?;
        Some(Self { node: self.node.children().last().unwrap_or(self.node), levels, ..self })
    }
}

/// An array of one chunk, or those of all chunks at one depth beside the first chunk's.
#[derive(Clone, Copy)]
pub(crate) enum Tree<'a> {
    One(Place<'a>),
    Many(Place<'a>, &'a [Arrays]),
}

/// One of the buffers of a [`Tree`]'s arrays.
#[derive(Clone, Copy)]
pub(crate) enum Parts<'a> {
    One(Part<'a>),
    Many(&'a [(Option<Region>, usize)]),
}

impl<'a> Parts<'a> {
    #[inline(always)]
    pub(crate) fn of(self, chunk: usize) -> Part<'a> {
        match self {
            Self::One(part) => part,
            Self::Many(all) => match &all[chunk] {
                (Some(region), first) => (region.bytes(), *first),
                (None, first) => (&[], *first),
            },
        }
    }
}

impl<'a> Tree<'a> {
    /// The place in the first chunk, which has the types of all.
    pub(crate) fn place(self) -> Place<'a> {
        let (Self::One(place) | Self::Many(place, _)) = self;
        place
    }

    pub(crate) fn encoding(self) -> Encoding {
        self.place().layout.encoding
    }

    /// How the slots find their children, and the arrays of those. `None` for the values, and for levels whose
    /// slots are structs.
    pub(crate) fn below(self) -> Option<(Link, Self)> {
        let child = self.place().child()?;
        let link = match self.place().levels[0].link {
            Link::Bytes(Binary::Fixed(width), size) if width.is_multiple_of(size) => {
                Link::Fixed((width / size) as usize)
            }
            link => link,
        };
        Some((
            link,
            if let Self::Many(_, all) = self {
                Self::Many(child, &all[1..])
            } else {
                Self::One(child)
            },
        ))
    }

    /// The values, keys or offsets.
    pub(crate) fn data(self) -> Parts<'a> {
        match self {
            Self::One(place) => {
                Parts::One((place.data().0.map_or(&[], Region::bytes), place.data().1))
            }
            Self::Many(_, all) => Parts::Many(&all[0].data),
        }
    }

    /// The bitmaps, unless it is known that there are no nulls.
    pub(crate) fn validity(self) -> Option<Parts<'a>> {
        match self {
            Self::One(place) => {
                place.validity().map(|(bits, first)| Parts::One((bits.bytes(), *first)))
            }
            Self::Many(_, all) => all[0].has_nulls.then_some(Parts::Many(&all[0].validity)),
        }
    }

    /// The number of slots in a chunk's array.
    #[inline(always)]
    pub(crate) fn len(self, chunk: usize) -> usize {
        match self {
            Self::One(place) => place.node.len(),
            Self::Many(_, all) => all[0].lens[chunk],
        }
    }
}
