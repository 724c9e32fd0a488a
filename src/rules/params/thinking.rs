//! `thinking_params`: the temperature and the filters of a request while it thinks.

use super::{FilterName, SamplingParams};

macro_rules! thinking_params {
    ($($name:ident, $setter:ident: $type:ty;)*) => {
        /// What replaces a request's temperature and filters inside a thinking block. Whatever is not set here stays
        /// as the request has it.
        ///
        /// ```
        /// # use logitguard::{SamplingParams, ThinkingParams};
        /// // Explore while thinking, and then give the likeliest answer.
        /// let thinking = ThinkingParams::new().with_temperature(0.6).with_top_p(0.95);
        /// let params = SamplingParams::greedy().with_thinking_params(thinking);
        /// assert_eq!(params.while_thinking().temperature(), 0.6);
        /// ```
        #[derive(Clone, Debug, Default, PartialEq)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
        pub struct ThinkingParams {
            $($name: Option<$type>,)*
            samplers: Option<Vec<FilterName>>,
        }

        impl ThinkingParams {
            $(
                #[doc = concat!("Replaces [`SamplingParams::", stringify!($name), "`].")]
                #[must_use]
                pub fn $setter(self, $name: $type) -> Self {
                    Self { $name: Some($name), ..self }
                }
            )*
        }

        impl SamplingParams {
            /// The parameters that hold inside a thinking block.
            #[must_use]
            pub fn while_thinking(&self) -> Self {
                let mut params = self.clone();
                let given = params.thinking_params.take().unwrap_or_default();
                Self {
                    $($name: given.$name.unwrap_or(params.$name),)*
                    samplers: given.samplers.or(params.samplers.take()),
                    ..params
                }
            }
        }
    };
}

thinking_params! {
    temperature, with_temperature: f32;
    top_k, with_top_k: i64;
    top_p, with_top_p: f32;
    min_p, with_min_p: f32;
    top_n_sigma, with_top_n_sigma: f32;
    typical_p, with_typical_p: f32;
    xtc_probability, with_xtc_probability: f32;
    xtc_threshold, with_xtc_threshold: f32;
}

impl ThinkingParams {
    /// Replaces nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces [`SamplingParams::samplers`].
    #[must_use]
    pub fn with_samplers(self, order: impl IntoIterator<Item = FilterName>) -> Self {
        Self { samplers: Some(order.into_iter().collect()), ..self }
    }
}

impl SamplingParams {
    /// Sets the temperature and the filters for the request's thinking blocks.
    #[must_use]
    pub fn with_thinking_params(self, params: impl Into<Option<ThinkingParams>>) -> Self {
        Self { thinking_params: params.into().map(Box::new), ..self }
    }

    /// What replaces the temperature and the filters while the request thinks.
    pub fn thinking_params(&self) -> Option<&ThinkingParams> {
        self.thinking_params.as_deref()
    }

    /// The name of a parameter that can force the end of a thinking block, if one is set.
    pub(crate) fn forces_tokens(&self) -> Option<&'static str> {
        let ends_loops = self.repetition_detection.is_some_and(|rule| rule.ends_thinking());
        let budget = (self.thinking_token_budget >= 0).then_some("thinking_token_budget");
        budget.or(ends_loops.then_some("repetition_detection.action"))
    }

    /// The name of a parameter that needs the model's thinking markers, if one is set.
    pub(crate) fn needs_markers(&self) -> Option<&'static str> {
        self.forces_tokens().or(self.thinking_params.as_ref().map(|_| "thinking_params"))
    }
}
