/// Reads a counter as C++'s `stoll` does, which is what ADD and BARRIER use: white space and a sign
/// may lead, and whatever follows the digits is ignored.
pub fn parse_counter(value: &[u8]) -> Option<i64> {
    let is_space = |byte: &&u8| byte.is_ascii_whitespace() || **byte == 0x0b;
    let number = &value[value.iter().take_while(is_space).count()..];
    let sign = usize::from(matches!(number, [b'+' | b'-', ..]));
    let digits = number[sign..].iter().take_while(|b| b.is_ascii_digit());
    let number = str::from_utf8(&number[..sign + digits.count()]).ok()?;
    number.parse().ok()
}
