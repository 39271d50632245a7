//! Streams, events and graphs.

use std::sync::Arc;
use std::time::Instant;

use crate::state::*;

const ILLEGAL_STATE: i32 = 401;
const NOT_READY: i32 = 600;
const CAPTURE_UNSUPPORTED: i32 = 900;
const CAPTURE_INVALIDATED: i32 = 901;
const RELAXED: i32 = 2;

/// A full queue is run, as a real one blocks.
const QUEUE_DEPTH: usize = 256;

pub type Work = Arc<dyn Fn(&mut State) -> Status + Send + Sync>;

#[derive(Default)]
pub struct Stream {
    pending: Vec<Work>,
    capture: Option<Capture>,
}

struct Capture {
    mode: i32,
    /// `None` once a forbidden call has spoilt it.
    nodes: Option<Vec<Work>>,
}

#[derive(Default)]
pub struct Event {
    stream: Option<usize>,
    reached: Option<Instant>,
}

impl State {
    pub fn enqueue(
        &mut self,
        handle: usize,
        work: impl Fn(&mut State) -> Status + Send + Sync + 'static,
    ) -> Status {
        let stream = self.streams.get(handle)?;
        match &mut stream.capture {
            Some(capture) => capture
                .nodes
                .as_mut()
                .ok_or(CAPTURE_INVALIDATED)?
                .push(Arc::new(work)),
            None => stream.pending.push(Arc::new(work)),
        }
        if stream.pending.len() >= QUEUE_DEPTH {
            self.drain(handle);
        }
        Ok(())
    }

    fn drain(&mut self, handle: usize) {
        let pending = self
            .streams
            .0
            .get_mut(&handle)
            .map(|(_, stream)| std::mem::take(&mut stream.pending));
        for work in pending.unwrap_or_default() {
            if self.sticky.is_none() {
                self.sticky = work(self).err();
            }
        }
    }

    pub fn drain_all(&mut self) {
        let handles: Vec<_> = self.streams.0.keys().copied().collect();
        handles.into_iter().for_each(|handle| self.drain(handle));
    }

    fn wait(&mut self, stream: usize) -> Status {
        self.refuse_in_capture(stream)?;
        self.drain(stream);
        self.sticky.map_or(Ok(()), Err)
    }

    pub fn refuse_in_capture(&mut self, stream: usize) -> Status {
        let Some(capture) = &mut self.streams.get(stream)?.capture else {
            return Ok(());
        };
        capture.nodes = None;
        Err(CAPTURE_UNSUPPORTED)
    }

    /// For calls that are forbidden while any stream captures in a mode other than relaxed.
    pub fn refuse_in_strict_capture(&mut self) -> Status {
        let mut captures = self
            .streams
            .0
            .values_mut()
            .filter_map(|(_, stream)| stream.capture.as_mut());
        captures
            .find(|capture| capture.mode != RELAXED)
            .map_or(Ok(()), |capture| {
                capture.nodes = None;
                Err(CAPTURE_UNSUPPORTED)
            })
    }
}

entries! {
    fn cuStreamCreate(s, stream: *mut usize, flags: u32) {
        require(flags <= 1, INVALID_VALUE)?;
        *stream = s.streams.add(Stream::default())?;
    }
    fn cuStreamSynchronize(s, stream: usize) {
        s.wait(stream)?;
    }

    fn cuEventCreate(s, event: *mut usize, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        *event = s.events.add(Event::default())?;
    }
    fn cuEventRecord(s, event: usize, stream: usize) {
        *s.events.get(event)? = Event { stream: Some(stream), reached: None };
        s.enqueue(stream, move |s| {
            s.events.0.entry(event).and_modify(|(_, event)| event.reached = Some(Instant::now()));
            Ok(())
        })?;
    }
    fn cuEventSynchronize(s, event: usize) {
        if let Some(stream) = s.events.get(event)?.stream {
            s.wait(stream)?;
        }
    }
    fn cuEventElapsedTime(s, milliseconds: *mut f32, start: usize, end: usize) {
        let start = s.events.get(start)?.reached.ok_or(NOT_READY)?;
        *milliseconds = (s.events.get(end)?.reached.ok_or(NOT_READY)? - start).as_secs_f32() * 1e3;
    }
    fn cuEventDestroy_v2(s, event: usize) {
        s.events.remove(event)?;
    }

    fn cuStreamBeginCapture_v2(s, stream: usize, mode: i32) {
        require((0..=RELAXED).contains(&mode), INVALID_VALUE)?;
        let capture = &mut s.streams.get(stream)?.capture;
        require(capture.is_none(), ILLEGAL_STATE)?;
        *capture = Some(Capture { mode, nodes: Some(Vec::new()) });
    }
    fn cuStreamEndCapture(s, stream: usize, graph: *mut usize) {
        *graph = 0;
        let capture = s.streams.get(stream)?.capture.take().ok_or(ILLEGAL_STATE)?;
        *graph = s.graphs.add(capture.nodes.ok_or(CAPTURE_INVALIDATED)?)?;
    }
    fn cuGraphInstantiateWithFlags(s, executable: *mut usize, graph: usize, flags: u64) {
        require(flags == 0, INVALID_VALUE)?;
        let nodes = s.graphs.get(graph)?.clone();
        *executable = s.executables.add(nodes)?;
    }
    fn cuGraphLaunch(s, executable: usize, stream: usize) {
        let nodes = s.executables.get(executable)?.clone();
        s.enqueue(stream, move |s| nodes.iter().try_for_each(|node| node(s)))?;
    }
    fn cuGraphDestroy(s, graph: usize) {
        s.graphs.remove(graph)?;
    }
    fn cuGraphExecDestroy(s, executable: usize) {
        s.executables.remove(executable)?;
    }
}
