//! How far the end of a history repeats what came before it. Loop detection, DRY and n-grams all ask this.
//!
//! The *match* at a distance is how many of the last tokens equal the token that many places before them. All
//! matches come from the Z algorithm on the history read backwards, in linear time. Within the furthest match so far,
//! a distance can start from the match of a smaller one, so no token is compared twice with success.

use crate::base::TokenId;

/// Tokens that are searched at once for a copy of the last one.
const RUN: usize = 32;

/// Finds the matches of the distances from 1 to `matches.len()`. Each that is above 0 goes to `visit` with its
/// distance, and to its place in `matches`. The other places are left as they are.
#[inline(always)]
pub(crate) fn find_matches(tokens: &[TokenId], matches: &mut [u32], mut visit: impl FnMut(usize, usize)) {
    let Some((last, earlier)) = tokens.split_last() else { return };
    let back = |places: usize| tokens[tokens.len() - 1 - places];
    let (mut furthest, mut reach) = (0, 0);
    let runs = earlier[earlier.len().saturating_sub(matches.len())..].rchunks(RUN).zip((1..).step_by(RUN));
    for (run, first) in runs.filter(|(run, _)| run.contains(last)) {
        for distance in (first..first + run.len()).filter(|&distance| back(distance) == *last) {
            let mut length = match distance < reach {
                true => (matches[distance - furthest - 1] as usize).min(reach - distance),
                false => 1,
            };
            while distance + length < tokens.len() && back(length) == back(distance + length) {
                length += 1;
            }
            if distance + length > reach {
                (furthest, reach) = (distance, distance + length);
            }
            matches[distance - 1] = length as u32;
            visit(distance, length);
        }
    }
}
