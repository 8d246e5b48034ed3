//! A SQL function that runs a candle model over a tensor column.

use std::hash::{Hash, Hasher};

use arrow_device::arrow_array::ArrayRef;
use arrow_device::arrow_schema::{DataType, FieldRef};
use arrow_device::{ArrowOptions, Column, DType, Options, RowType};
use datafusion::error::{DataFusionError, Result as SqlResult};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};

use crate::Result;
use crate::candle::{from_candle, to_candle};

/// `embed(image)`, for images of 2 x 3 and embeddings of 4.
#[derive(Debug)]
pub struct Embed {
    weights: candle_core::Tensor,
    signature: Signature,
    field: FieldRef,
}

impl Embed {
    pub fn new(weights: candle_core::Tensor) -> Result<Self> {
        let field = RowType::new(DType::F32, &[4])?.to_field("embedding", &ArrowOptions::new())?;
        Ok(Self {
            weights,
            signature: Signature::any(1, Volatility::Immutable),
            field: field.into(),
        })
    }

    fn model(&self, images: &candle_core::Tensor) -> Result<candle_core::Tensor> {
        Ok(images.flatten_from(1)?.matmul(&self.weights)?)
    }

    fn run(&self, call: &ScalarFunctionArgs) -> Result<ArrayRef> {
        let images = call.args[0].to_array(call.number_rows)?;
        let column = Column::new(call.arg_fields[0].clone(), [images]);
        let (images, nulls) =
            column.to_masked(&Options::new().dtype(DType::F32).row_shape(&[2, 3]))?;
        let embeddings = from_candle(&self.model(&to_candle(images)?)?)?;
        Ok(embeddings.into_array(&call.return_field, nulls)?)
    }
}

impl ScalarUDFImpl for Embed {
    fn name(&self) -> &str {
        "embed"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> SqlResult<DataType> {
        Ok(self.field.data_type().clone())
    }

    /// The field carries the tensor type, which `return_type` cannot.
    fn return_field_from_args(&self, _: ReturnFieldArgs<'_>) -> SqlResult<FieldRef> {
        Ok(self.field.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> SqlResult<ColumnarValue> {
        self.run(&call).map(ColumnarValue::Array).map_err(DataFusionError::External)
    }
}

// DataFusion compares functions, to compute equal expressions once.
impl PartialEq for Embed {
    fn eq(&self, other: &Self) -> bool {
        self.weights.id() == other.weights.id()
    }
}

impl Eq for Embed {}

impl Hash for Embed {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.weights.id().hash(state);
    }
}
