//! The macro behind the table of parameters in `mod.rs`.

/// Writes all that follows from a table of parameters: `SamplingParams` with its defaults and checks,
/// the list of keys from which flags and HTTP fields are made, and the reader and writer of those keys.
///
/// An entry is `name, setter: Type = default`, and then what it may hold: `in RANGE`, or `by CHECK` with a
/// function from `checks.rs`, or neither. A plain value gets its getter and setter from `settings!`. A list
/// names no setter, and has both written by hand, since they take iterators and give slices.
macro_rules! parameters {
    ($(
        $(#[doc = $doc:literal])*
        $name:ident $(, $setter:ident $(from $input:ty)?)?: $type:ty = $default:expr
        $(, in $range:expr)? $(, by $check:path)?;
    )*) => {
        /// The sampling parameters of one request, under vLLM's and llama.cpp's names. They are checked at
        /// admission.
        ///
        /// ```
        /// let params = logitguard::SamplingParams::new().with_temperature(0.8).with_top_k(50).with_seed(7);
        /// assert_eq!(params.top_k(), 50);
        /// ```
        #[derive(Clone, Debug, PartialEq)]
        pub struct SamplingParams {
            $(pub(super) $name: $type,)*
        }

        /// Temperature 1, and everything else off.
        impl Default for SamplingParams {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl SamplingParams {
            /// The name of every parameter, with a description, for making flags and request fields.
            pub fn keys() -> impl Iterator<Item = (&'static str, &'static str)> {
                [$((stringify!($name), concat!($($doc,)* $(" Range: ", stringify!($range), ".")?).trim()),)*]
                    .into_iter()
            }

            /// Makes the checks of admission, so that a server can refuse a request before it queues it.
            ///
            /// # Errors
            /// [`Error::Invalid`](crate::Error::Invalid), naming the field, its value and the limit.
            pub fn validate(&self, config: &SamplerConfig) -> Result<()> {
                in_default_mode(|| {
                    $(
                        $(check_range(stringify!($name), self.$name, $range)?;)?
                        $($check(stringify!($name), &self.$name, config)?;)?
                    )*
                    checks::together(self, config)
                })
            }

            $(parameters!(@methods
                [$(#[doc = $doc])* $(#[doc = concat!("Range: `", stringify!($range), "`.")])?]
                $name $(, $setter $(from $input)?)?: $type
            );)*
        }

        /// The parameters that a request sets, as read from JSON, to be laid over a model's defaults.
        /// A key that is missing or null sets nothing, and an unknown key is an error.
        ///
        /// ```
        /// # use logitguard::{ParamOverrides, SamplingParams};
        /// let request: ParamOverrides = serde_json::from_str(r#"{"top_k": 5, "top_p": null}"#)?;
        /// let params = request.over(SamplingParams::new().with_top_k(20).with_top_p(0.8));
        /// assert_eq!((params.top_k(), params.top_p()), (5, 0.8));
        /// # Ok::<(), serde_json::Error>(())
        /// ```
        #[cfg(feature = "serde")]
        #[derive(Clone, Debug, serde::Deserialize)]
        #[serde(rename = "Wire", deny_unknown_fields, expecting = "an object of sampling parameters")]
        pub struct ParamOverrides {
            $(#[serde(default)] $name: Option<<$type as declare::Overridable>::Given>,)*
        }

        #[cfg(feature = "serde")]
        impl ParamOverrides {
            /// `defaults`, with each parameter that the request sets replaced.
            pub fn over(self, defaults: SamplingParams) -> SamplingParams {
                SamplingParams { $($name: self.$name.map_or(defaults.$name, Into::into),)* }
            }
        }

        /// Serialises as the keys that are not at their defaults.
        #[cfg(feature = "serde")]
        pub(super) struct ChangedKeys<'a>(pub &'a SamplingParams);

        #[cfg(feature = "serde")]
        impl serde::Serialize for ChangedKeys<'_> {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                use serde::ser::SerializeMap;
                let (mut keys, defaults) = (serializer.serialize_map(None)?, SamplingParams::default());
                $(if in_default_mode(|| self.0.$name != defaults.$name) {
                    keys.serialize_entry(stringify!($name), &self.0.$name)?;
                })*
                keys.end()
            }
        }
    };
    (@methods $docs:tt $name:ident: $type:ty) => {};
    (@methods [$($docs:tt)*] $name:ident, $setter:ident $(from $input:ty)?: $type:ty) => {
        settings! { $($docs)* $name, $setter: $type $(as $input)?; }
    };
}

/// What a request gives for a parameter of this type: the value itself, or the inside of an `Option`.
#[cfg(feature = "serde")]
pub(super) trait Overridable: Sized {
    type Given: Into<Self>;
}

#[cfg(feature = "serde")]
mod overridable {
    use super::super::{Biases, DrawMethod, LogprobsMode, SharedList, StopWord, TokenId};
    use super::Overridable;

    impl<T> Overridable for Option<T> {
        type Given = T;
    }

    macro_rules! as_they_are {
        ($($type:ty),*) => { $(impl Overridable for $type { type Given = Self; })* };
    }
    as_they_are!(bool, f32, i64, usize, DrawMethod, LogprobsMode, Vec<TokenId>, Biases);
    as_they_are!(SharedList<Vec<TokenId>>, SharedList<StopWord>);
}
