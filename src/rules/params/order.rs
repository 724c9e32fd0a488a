//! `samplers`: which filters run, and in what order.

use crate::base::{Error, Result};
use crate::rules::config::SamplerConfig;

/// An entry of `samplers`. In JSON it is the parameter's name, or one of llama.cpp's other spellings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum FilterName {
    /// Accepted ahead of all filters. Penalties apply whether they are named or not.
    Penalties,
    /// Accepted ahead of all filters. DRY applies whether it is named or not.
    Dry,
    /// The filters ahead of it see a temperature of 1.
    #[cfg_attr(feature = "serde", serde(alias = "temp"))]
    Temperature,
    /// `top_n_sigma`.
    #[cfg_attr(feature = "serde", serde(alias = "top-n-sigma"))]
    TopNSigma,
    /// `min_p`.
    #[cfg_attr(feature = "serde", serde(alias = "min-p"))]
    MinP,
    /// `top_k`.
    #[cfg_attr(feature = "serde", serde(alias = "top-k"))]
    TopK,
    /// `top_p`.
    #[cfg_attr(feature = "serde", serde(alias = "top-p", alias = "nucleus"))]
    TopP,
    /// `typical_p`.
    #[cfg_attr(
        feature = "serde",
        serde(alias = "typ_p", alias = "typ-p", alias = "typical-p", alias = "typical")
    )]
    TypicalP,
    /// `xtc_probability` and `xtc_threshold`.
    Xtc,
}

impl FilterName {
    pub(super) const DEFAULT_ORDER: &[Self] =
        &[Self::Temperature, Self::TopNSigma, Self::MinP, Self::TopK, Self::TopP, Self::TypicalP, Self::Xtc];

    fn key(self) -> &'static str {
        match self {
            Self::Penalties => "penalties",
            Self::Dry => "dry",
            Self::Temperature => "temperature",
            Self::TopNSigma => "top_n_sigma",
            Self::MinP => "min_p",
            Self::TopK => "top_k",
            Self::TopP => "top_p",
            Self::TypicalP => "typical_p",
            Self::Xtc => "xtc",
        }
    }
}

pub(super) fn check(field: &'static str, order: &Option<Vec<FilterName>>, _: &SamplerConfig) -> Result<()> {
    let order = order.as_deref().unwrap_or_default();
    let is_filter = |name: &&FilterName| FilterName::DEFAULT_ORDER.contains(name);
    for (index, name) in order.iter().enumerate() {
        if order[..index].contains(name) {
            return Err(Error::invalid(
                field,
                format_args!("{} twice", name.key()),
                "each name at most once",
            ));
        }
        if let Some(filter) = order[..index].iter().find(is_filter).filter(|_| !is_filter(&name)) {
            let value = format!("{} after {}", name.key(), filter.key());
            return Err(Error::invalid(field, value, "penalties and dry only at the front"));
        }
    }
    Ok(())
}
