//! The 64 random bits of a draw, from Philox4x32-10. This generator keeps no state: it scrambles the token's
//! position and the child index under the seed, so batching, pauses and rollbacks cannot change a draw.

fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let first = 0xD251_1F53 * u64::from(counter[0]);
        let second = 0xCD9E_8D57 * u64::from(counter[2]);
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

/// The first word for the token that follows `position` generated ones.
pub(crate) fn random_word(seed: u64, position: u32, child_index: u32) -> u64 {
    redrawn_word(seed, position, 0, child_index)
}

/// The word for that token after `redraws` others have been turned down.
pub(crate) fn redrawn_word(seed: u64, position: u32, redraws: u32, child_index: u32) -> u64 {
    let words = philox([position, redraws, child_index, 0], [seed as u32, (seed >> 32) as u32]);
    u64::from(words[1]) << 32 | u64::from(words[0])
}

/// XTC's coin for that token. A redraw does not toss it again.
pub(crate) fn coin(seed: u64, position: u32, child_index: u32) -> u32 {
    philox([position, 0, child_index, 1], [seed as u32, (seed >> 32) as u32])[1]
}

#[cfg(test)]
mod tests {
    use super::philox;

    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(philox([!0; 4], [!0; 2]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }
}
