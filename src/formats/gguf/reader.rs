//! Reading fields that may not be there. No count or length is used before it is checked against
//! the bytes that are left.

/// What is wrong with a field. The caller adds whose field it is.
pub(super) type Parsed<T> = Result<T, String>;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes<const N: usize>(&mut self, field: &str) -> Parsed<[u8; N]> {
        let found = self.0.split_first_chunk();
        let (bytes, rest) =
            found.ok_or_else(|| format!("the file ends within the {field}; it is truncated"))?;
        self.0 = rest;
        Ok(*bytes)
    }

    pub fn u32(&mut self, field: &str) -> Parsed<u32> {
        self.bytes(field).map(u32::from_le_bytes)
    }

    /// A 64-bit size. One that passes the address space fails the check that follows it.
    pub fn size(&mut self, field: &str) -> Parsed<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.bytes(field)?)).unwrap_or(usize::MAX))
    }

    /// The number of items that follow, each of at least `item_bytes`.
    pub fn count(&mut self, field: &str, item_bytes: usize) -> Parsed<usize> {
        let (count, left) = (self.size(field)?, self.0.len());
        if count > left / item_bytes {
            return Err(format!(
                "the {field} {count} is more than the remaining {left} bytes can hold; the file is truncated or damaged"
            ));
        }
        Ok(count)
    }

    /// The next `len` bytes, which [`count`](Self::count) has found to be there.
    pub fn take(&mut self, len: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(len);
        self.0 = rest;
        taken
    }

    pub fn string(&mut self, length_field: &str) -> Parsed<&'a [u8]> {
        self.count(length_field, 1).map(|len| self.take(len))
    }

    /// A key, or a tensor's name.
    pub fn name(&mut self) -> Parsed<&'a str> {
        const MAX_BYTES: usize = u16::MAX as usize;
        match self.string("name length")? {
            [] => Err("the name is empty".into()),
            name if name.len() > MAX_BYTES => Err(format!(
                "the name length {} passes the limit of {MAX_BYTES}",
                name.len()
            )),
            name => str::from_utf8(name).map_err(|_| "the name is not UTF-8".into()),
        }
    }
}
