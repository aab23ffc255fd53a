//! The pickles that `torch.save` writes, as plain data: a call is noted and never made.
//!
//! `burn-store` refuses the whole file over a key that is a number, as in any optimiser's state.

/// Why a file cannot be read.
#[derive(Debug, PartialEq)]
pub enum Fault {
    Damaged,
    /// The file may be whole, but holds this.
    Unsupported(String),
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Damaged => f.write_str("is cut off or damaged; download it again"),
            Self::Unsupported(what) => write!(
                f,
                "holds {what}, which cannot be read; save the weights with `torch.save(model.state_dict(), FILE)`"
            ),
        }
    }
}

/// A place in [`Pickle::objects`].
pub type Id = usize;

pub enum Object {
    Int(i64),
    /// A string, or the name of a class or function without its module.
    Text(String),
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
    /// Reads one pickle off the front of `bytes`.
    pub fn read(bytes: &mut &[u8]) -> Result<Self, Fault> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        loop {
            match machine.take(1).ok_or(Fault::Damaged)?[0] {
                b'.' => break,
                // Protocol 0's memo and references, registered extensions, and outside buffers.
                code @ (b'g' | b'p' | b'P' | 0x82..=0x84 | 0x97) => {
                    return Err(Fault::Unsupported(format!("the pickle code {code:#04x}")));
                }
                code => machine.step(code).ok_or(Fault::Damaged)?,
            }
        }
        *bytes = machine.rest;
        Ok(Self { root: machine.stack.pop().ok_or(Fault::Damaged)?, objects: machine.objects })
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Object::Items(items) = &self.objects[id] { Some(items) } else { None }
    }

    /// A string, or the name of a class or function.
    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) = &self.objects[id] { Some(text) } else { None }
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
    /// Runs one instruction, which the comments name as Python's `pickletools` does. `None` if
    /// the pickle is cut off or damaged.
    fn step(&mut self, code: u8) -> Option<()> {
        let text = |bytes| Object::Text(String::from_utf8_lossy(bytes).into());
        let object = match code {
            // PROTO, FRAME, READONLY_BUFFER
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            0x98 => return Some(()),
            // MARK, POP_MARK, DUP
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            b'1' => return self.pop_to_mark().map(drop),
            b'2' => return self.stack.last().copied().map(|top| self.stack.push(top)),
            // POP, and BUILD, whose state no tensor needs
            b'0' | b'b' => return self.stack.pop().map(drop),
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' | b'r' | 0x94 => {
                let key = match code {
                    b'q' => self.number(1)?,
                    b'r' => self.number(4)?,
                    _ => self.memo.len(),
                };
                self.memo.insert(key, *self.stack.last()?);
                return Some(());
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = self.number(if code == b'h' { 1 } else { 4 })?;
                return self.memo.get(&key).map(|&id| self.stack.push(id));
            }
            // APPEND, SETITEM, APPENDS, SETITEMS, ADDITEMS
            b'a' | b's' | b'e' | b'u' | 0x90 => {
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
            // NONE, NEWTRUE, NEWFALSE, EMPTY_SET
            b'N' | 0x88 | 0x89 | 0x8f => Object::Other,
            // BINFLOAT, LONG4, BINBYTES and their like
            b'G' => self.take(8).map(|_| Object::Other)?,
            0x8b | b'B' => self.counted(4).map(|_| Object::Other)?,
            0x8e | 0x96 => self.counted(8).map(|_| Object::Other)?,
            // FROZENSET, OBJ, NEWOBJ_EX
            0x91 | b'o' => self.pop_to_mark().map(|_| Object::Other)?,
            0x92 => self.pop(3).map(|_| Object::Other)?,
            // BININT1, BININT2, BININT, LONG1
            b'K' => Object::Int(self.number(1)? as i64),
            b'M' => Object::Int(self.number(2)? as i64),
            b'J' => Object::Int((self.number(4)? as i32).into()),
            0x8a => match self.counted(1)? {
                bytes if bytes.len() > 7 || bytes.last() >= Some(&0x80) => Object::Other,
                bytes => Object::Int(little_endian(bytes) as i64),
            },
            // INT, LONG
            b'I' | b'L' => {
                let digits = str::from_utf8(self.line()?).ok()?.trim_end_matches('L');
                digits.parse().map_or(Object::Other, Object::Int)
            }
            // BINUNICODE, BINSTRING, and their short and long forms
            b'X' | b'T' => text(self.counted(4)?),
            0x8c | b'U' | b'C' => text(self.counted(1)?),
            0x8d => text(self.counted(8)?),
            // GLOBAL and STACK_GLOBAL, of which only the name is kept
            b'c' => self.line().and(self.line()).map(text)?,
            0x93 => return self.pop(2).map(|names| self.stack.push(names[1])),
            // EMPTY_LIST, EMPTY_TUPLE, TUPLE1 to TUPLE3, TUPLE, LIST
            b']' | b')' => Object::Items(Vec::new()),
            0x85..=0x87 => Object::Items(self.pop((code - 0x84).into())?),
            b't' | b'l' => Object::Items(self.pop_to_mark()?),
            // EMPTY_DICT, DICT
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.pop_to_mark()?),
            // BINPERSID
            b'Q' => Object::Outside(self.stack.pop()?),
            // REDUCE, NEWOBJ
            b'R' | 0x81 => {
                let [callee, arguments] = self.pop(2)?.try_into().ok()?;
                match &self.objects[callee] {
                    Object::Text(name) if name == "OrderedDict" => {
                        Object::Dict(self.take_pairs(arguments))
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

    /// Python 2 hands an `OrderedDict` its entries as a list of pairs. They move, so that no
    /// small file can make many copies of them.
    fn take_pairs(&mut self, arguments: Id) -> Vec<Id> {
        let mut take = |id: Id| match &mut self.objects[id] {
            Object::Items(items) => std::mem::take(items),
            _ => Vec::new(),
        };
        let pairs = take(arguments).first().map(|&list| take(list)).unwrap_or_default();
        pairs.into_iter().flat_map(take).collect()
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
