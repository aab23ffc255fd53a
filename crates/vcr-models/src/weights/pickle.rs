//! The pickles that `torch.save` writes, as plain data: a call is noted and never made.
//!
//! `burn-store` refuses the whole file over a key that is a number, as in any optimiser's state.

/// A place in [`Pickle::objects`].
pub type Id = usize;

pub enum Object {
    Int(i64),
    Text(String),
    /// A class or function, without its module.
    Name(String),
    /// A list or a tuple.
    Items(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Call {
        callee: Id,
        arguments: Id,
    },
    /// A reference to data outside the pickle.
    Outside(Id),
    /// Anything that says nothing about a tensor.
    Other,
}

#[derive(Default)]
pub struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: std::collections::HashMap<usize, Id>,
}

impl Pickle {
    /// Reads one pickle off the front of `bytes`; `None` if it is cut off, damaged or not PyTorch's.
    pub fn read(bytes: &mut &[u8]) -> Option<Self> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        loop {
            match machine.take(1)?[0] {
                b'.' => break,
                code => machine.step(code)?,
            }
        }
        *bytes = machine.rest;
        Some(Self { root: machine.stack.pop()?, objects: machine.objects })
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Object::Items(items) = &self.objects[id] { Some(items) } else { None }
    }

    /// A string, or the name of a class or function.
    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) | Object::Name(text) = &self.objects[id] {
            Some(text)
        } else {
            None
        }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Object::Int(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    /// The entries of a dictionary whose keys are strings; none of anything else.
    pub fn entries(&self, id: Id) -> impl Iterator<Item = (&str, Id)> {
        let flat = if let Object::Dict(flat) = &self.objects[id] { &flat[..] } else { &[] };
        flat.chunks_exact(2).filter_map(|pair| Some((self.text(pair[0])?, pair[1])))
    }
}

impl<'a> Machine<'a> {
    /// The codes are those of Python's `pickletools`.
    fn step(&mut self, code: u8) -> Option<()> {
        let object = match code {
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            b'q' | b'r' | 0x94 => {
                let key = if code == 0x94 {
                    self.memo.len()
                } else {
                    self.number(if code == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key, *self.stack.last()?);
                return Some(());
            }
            b'h' | b'j' => {
                let key = self.number(if code == b'h' { 1 } else { 4 })?;
                return self.memo.get(&key).map(|&id| self.stack.push(id));
            }
            b'b' => return self.stack.pop().map(drop),
            b'a' | b's' | b'e' | b'u' => {
                let added = match code {
                    b'a' => self.pop(1)?,
                    b's' => self.pop(2)?,
                    _ => self.pop_to_mark()?,
                };
                if let Object::Items(known) | Object::Dict(known) =
                    &mut self.objects[*self.stack.last()?]
                {
                    known.extend(added);
                }
                return Some(());
            }
            b'N' | 0x88 | 0x89 => Object::Other,
            b'G' => self.take(8).map(|_| Object::Other)?,
            b'K' => Object::Int(self.number(1)? as i64),
            b'M' => Object::Int(self.number(2)? as i64),
            b'J' => Object::Int((self.number(4)? as i32).into()),
            0x8a => match self.counted(1)? {
                bytes if bytes.len() > 7 || bytes.last() >= Some(&0x80) => Object::Other,
                bytes => Object::Int(little_endian(bytes) as i64),
            },
            b'X' | b'T' | b'B' => Object::Text(String::from_utf8_lossy(self.counted(4)?).into()),
            0x8c | b'U' | b'C' => Object::Text(String::from_utf8_lossy(self.counted(1)?).into()),
            b'c' => self
                .line()
                .and(self.line())
                .map(|name| Object::Name(String::from_utf8_lossy(name).into()))?,
            0x93 => return self.pop(2).map(|names| self.stack.push(names[1])),
            b']' | b')' => Object::Items(Vec::new()),
            0x85..=0x87 => Object::Items(self.pop((code - 0x84).into())?),
            b't' => Object::Items(self.pop_to_mark()?),
            b'}' => Object::Dict(Vec::new()),
            b'Q' => Object::Outside(self.stack.pop()?),
            b'R' | 0x81 => {
                let [callee, arguments] = self.pop(2)?.try_into().ok()?;
                match &self.objects[callee] {
                    Object::Name(name) | Object::Text(name) if name == "OrderedDict" => {
                        Object::Dict(Vec::new())
                    }
                    _ => Object::Call { callee, arguments },
                }
            }
            _ => return None,
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Some(())
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    fn number(&mut self, bytes: usize) -> Option<usize> {
        self.take(bytes).map(little_endian)
    }

    /// Bytes that follow their own count.
    fn counted(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.number(bytes).and_then(|count| self.take(count))
    }

    fn line(&mut self) -> Option<&'a [u8]> {
        let end = self.rest.iter().position(|&byte| byte == b'\n')?;
        Some(&self.take(end + 1)?[..end])
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }
}

pub fn little_endian(bytes: &[u8]) -> usize {
    bytes.iter().rfold(0, |high, &byte| high << 8 | usize::from(byte))
}
