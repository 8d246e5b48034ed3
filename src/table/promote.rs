//! The element type for columns that differ.

use smallvec::SmallVec;

use crate::dtype::DType;
use crate::error::{Error, Result};

/// From the narrowest. The first that holds every column's type is chosen.
const CANDIDATES: [DType; 16] = {
    use DType::*;
    [
        Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, Complex32, Complex64,
        Complex128,
    ]
};

/// Whether every value of `narrow` is exactly one of `wide`, and the two can be cast.
fn holds(wide: DType, narrow: DType) -> bool {
    use DType::*;
    if let (Some(wide), Some(narrow)) = (wide.complex_part(), narrow.complex_part()) {
        return holds(wide, narrow);
    }
    wide == narrow
        || match narrow {
            Bool => CANDIDATES.contains(&wide) && wide.complex_part().is_none(),
            U8 => matches!(wide, U16 | I16 | F16 | BF16) || holds(wide, U16),
            I8 => matches!(wide, I16 | F16 | BF16) || holds(wide, I16),
            U16 => matches!(wide, I32 | F32) || holds(wide, U32),
            I16 => wide == F32 || holds(wide, I32),
            U32 => matches!(wide, U64 | I64 | F64),
            I32 => matches!(wide, I64 | F64),
            F16 | BF16 => matches!(wide, F32 | F64),
            F32 => wide == F64,
            _ => false,
        }
}

/// The narrowest type that holds every value of every column's type exactly.
pub(super) fn common_dtype<'a>(columns: impl Iterator<Item = (&'a str, DType)>) -> Result<DType> {
    let (mut seen, mut common) = (SmallVec::<[DType; 16]>::new(), None);
    for (name, dtype) in columns {
        if seen.contains(&dtype) {
            continue;
        }
        seen.push(dtype);
        let fits = CANDIDATES
            .into_iter()
            .chain([dtype])
            .find(|&wide| seen.iter().all(|&narrow| holds(wide, narrow)));
        let others = common.unwrap_or(dtype);
        common = Some(fits.ok_or_else(|| Error::NoCommonDType {
            column: name.into(),
            dtype,
            others,
        })?);
    }
    Ok(common.unwrap_or(DType::F64))
}
