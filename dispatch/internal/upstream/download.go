package upstream

import (
	"context"
	"fmt"
	"io"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/headrace/headrace/dispatch/internal/dirsink"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

// Ranges, in chunks, are long enough to hide the round trip of a request, and
// shrink towards the end so that all streams finish together.
const (
	minRange = 2
	maxRange = 32
)

// unknown is the hash of a chunk that has not been seen.
var unknown manifest.Hash

// A Download puts a selection in a sink. Unless it has a Spread it goes in the
// order of the listing, so that others can follow it.
type Download struct {
	*Selection
	// Spread, if it is set before Run, is how many files to fetch at once. Writes to
	// one file take turns, so that is faster, but of no use to those who follow.
	Spread int

	Sink *dirsink.Sink
	// Limit, if it is set before Run, paces what is fetched.
	Limit    *rate.Limiter
	counters *pipeline.Counters
	ledger   ledger
	files    []*fileState // in the order of the listing
	byEntry  []*fileState

	// mu guards what it says in each fileState, and failure.
	mu       sync.Mutex
	advanced sync.Cond
	failure  error

	closing struct {
		sync.RWMutex
		isClosed bool
	}
}

type fileState struct {
	*File
	entry int32
	key   fileKey
	// A chunk's hash belongs to its worker until it is done, and then does not change.
	hashes []manifest.Hash
	// passed means that hashes were those of the checked file before any worker started.
	passed bool
	// sums has those of the chunks that this run has fetched, if the check is a Joiner.
	sums  [][]byte
	whole struct {
		sync.Once
		check Check
		err   error
	}

	// Under Download.mu:
	done     []bool
	frontier int // the first chunk that is not done
	checked  bool
}

func (f *fileState) chunk(number int) pipeline.Chunk {
	offset := int64(number) * manifest.ChunkSize
	return pipeline.Chunk{Hash: f.hashes[number], Entry: f.entry, Offset: offset, Length: int32(min(f.Size-offset, manifest.ChunkSize))}
}

// NewDownload takes over a sink that was opened with the selection's listing.
func NewDownload(s *Selection, sink *dirsink.Sink, counters *pipeline.Counters) *Download {
	d := &Download{Selection: s, Sink: sink, counters: counters, byEntry: make([]*fileState, len(s.files))}
	d.advanced.L, d.ledger.open = &d.mu, sink.OpenLedger
	for entry, file := range s.files {
		if file != nil {
			chunks := manifest.Chunks(file.Size)
			f := &fileState{File: file, entry: int32(entry), key: file.key(), hashes: make([]manifest.Hash, chunks), done: make([]bool, chunks)}
			d.files, d.byEntry[entry] = append(d.files, f), f
		}
	}
	return d
}

// Close closes the sink. Those who follow the download and would wait get failure.
func (d *Download) Close(failure error) {
	d.update(func() { d.failure = failure })
	d.closing.Lock()
	defer d.closing.Unlock()
	d.closing.isClosed = true
	d.Sink.Close()
}

// Run returns the version id once the sink has every chunk, and every file has
// passed its check.
func (d *Download) Run(ctx context.Context) (version string, _ error) {
	d.ledger.load(d.files)
	defer d.ledger.close()
	if err := d.recognizeAll(ctx); err != nil {
		return "", err
	}
	group, ctx := errgroup.WithContext(ctx)
	tasks := make(chan task)
	group.Go(func() error {
		defer close(tasks)
		return d.hand(ctx, group, tasks)
	})
	for range d.Streams {
		group.Go(func() error { return d.work(ctx, tasks) })
	}
	if err := group.Wait(); err != nil {
		return "", err
	}
	digest := manifest.NewDigest(d.Listing)
	for _, f := range d.files {
		digest.Add(f.hashes)
	}
	return digest.Version(), nil
}

// recognizeAll learns the hashes of the files that this machine has whole.
func (d *Download) recognizeAll(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(min(2*runtime.GOMAXPROCS(0), d.Streams))
	for _, f := range d.files {
		if f.passed || f.Size == 0 || f.Local == "" && !d.Sink.MayKeep(f.entry) {
			continue
		}
		group.Go(func() error {
			if fd, err := d.Sink.OpenExisting(f.entry); err == nil {
				if err := d.recognize(ctx, f, os.NewFile(uintptr(fd), f.Path)); err != nil || f.passed {
					return err
				}
			}
			if local := f.openLocal(); local != nil {
				return d.recognize(ctx, f, local)
			}
			return nil
		})
	}
	return group.Wait()
}

var buffers = sync.Pool{New: func() any { return new([manifest.ChunkSize]byte) }}

// recognize closes candidate. One that is wrong or cannot be read is no error.
func (d *Download) recognize(ctx context.Context, f *fileState, candidate *os.File) error {
	defer candidate.Close()
	check, err := d.newCheck(ctx, f)
	if check == nil || err != nil {
		return err
	}
	buffer := buffers.Get().(*[manifest.ChunkSize]byte)
	defer buffers.Put(buffer)
	hashes := make([]manifest.Hash, len(f.hashes))
	for number := range hashes {
		data := buffer[:f.chunk(number).Length]
		if _, err := io.ReadFull(candidate, data); err != nil || ctx.Err() != nil {
			return ctx.Err()
		}
		hashes[number] = manifest.Sum(data)
		_, _ = check.Write(data)
		d.Pulse.beats.Add(1)
	}
	if check.Verify() == nil {
		f.hashes, f.passed = hashes, true
		d.ledger.noteAll(f)
	}
	return nil
}

func (d *Download) newCheck(ctx context.Context, f *fileState) (Check, error) {
	defer d.Pulse.Wait()()
	return f.NewCheck(ctx)
}

// wholeCheck returns the one check of a file that is downloaded.
func (d *Download) wholeCheck(ctx context.Context, f *fileState) (Check, error) {
	f.whole.Do(func() {
		f.sums = make([][]byte, len(f.hashes))
		f.whole.check, f.whole.err = d.newCheck(ctx, f)
	})
	return f.whole.check, f.whole.err
}

// A task is the chunks of one file from first up to end.
type task struct {
	*fileState
	first, end int
}

// hand gives out the tasks. A file of several chunks gets a checker, which reads
// close behind the workers and so finds the bytes in the page cache.
func (d *Download) hand(ctx context.Context, group *errgroup.Group, tasks chan<- task) error {
	checkers := make(chan struct{}, d.Streams)
	left := manifest.Chunks(d.Listing.Bytes)
	var open []task // for each file under way, what is left of it
	for waiting := d.files; len(waiting)+len(open) > 0; {
		for ; len(waiting) > 0 && len(open) < min(max(d.Spread, 1), d.Streams); waiting = waiting[1:] {
			f := waiting[0]
			if open = append(open, task{fileState: f}); len(f.hashes) <= 1 {
				continue
			}
			select {
			case checkers <- struct{}{}:
			case <-ctx.Done():
				return ctx.Err()
			}
			group.Go(func() error {
				defer func() { <-checkers }()
				return d.check(ctx, f)
			})
		}
		next := open[0]
		length := int(min(max(left/int64(2*d.Streams), minRange), maxRange))
		if next.end = min(next.first+length, len(next.hashes)); d.WholeFiles {
			next.end = len(next.hashes)
		}
		if open = open[1:]; next.end < len(next.hashes) {
			open = append(open, task{fileState: next.fileState, first: next.end})
		}
		select {
		case tasks <- next:
			left -= int64(next.end - next.first)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

type worker struct {
	*Download
	writer pipeline.Writer
	buffer *[manifest.ChunkSize]byte
}

func (d *Download) work(ctx context.Context, tasks <-chan task) error {
	w := worker{Download: d, writer: d.Sink.NewWriter()}
	defer w.writer.Close()
	for t := range tasks {
		w.buffer = buffers.Get().(*[manifest.ChunkSize]byte)
		err := w.do(ctx, t)
		if buffers.Put(w.buffer); err == nil && len(t.hashes) <= 1 {
			err = d.check(ctx, t.fileState)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *worker) do(ctx context.Context, t task) error {
	if t.Size == 0 {
		empty := pipeline.Chunk{Hash: manifest.Sum(nil), Entry: t.entry}
		if reused, err := w.writer.Reuse(ctx, empty); reused || err != nil {
			return err
		}
		return w.writer.Write(ctx, empty, nil)
	}
	missing := t.first // where the run of chunks begins that has to be fetched
	for number := t.first; number < t.end; number++ {
		found, err := w.find(ctx, t.fileState, number)
		if err == nil && found {
			w.finish(t.fileState, number)
			err, missing = w.fetch(ctx, task{t.fileState, missing, number}), number+1
		}
		if err != nil {
			return err
		}
	}
	return w.fetch(ctx, task{t.fileState, missing, t.end})
}

// find gives the sink a chunk that this machine has.
func (w *worker) find(ctx context.Context, f *fileState, number int) (bool, error) {
	chunk := f.chunk(number)
	if chunk.Hash == unknown || ctx.Err() != nil {
		return false, ctx.Err()
	}
	if reused, err := w.writer.Reuse(ctx, chunk); reused || err != nil {
		return reused, err
	}
	data := w.buffer[:chunk.Length]
	if !f.readLocal(data, chunk.Offset) || manifest.Sum(data) != chunk.Hash {
		return false, nil
	}
	return true, w.writer.Write(ctx, chunk, data)
}

func (w *worker) fetch(ctx context.Context, t task) error {
	offset := int64(t.first) * manifest.ChunkSize
	r := w.newReader(t.entry, offset, min(int64(t.end)*manifest.ChunkSize, t.Size)-offset)
	defer r.close()
	for number := t.first; number < t.end; number++ {
		chunk := t.chunk(number)
		data := w.buffer[:chunk.Length]
		if err := pipeline.Pace(ctx, w.Limit, chunk); err != nil {
			return err
		}
		if err := r.fill(ctx, data); err != nil {
			return err
		}
		w.counters.Fetched.Add(int64(chunk.Length))
		if hash := manifest.Sum(data); hash != chunk.Hash {
			if t.passed {
				w.ledger.note(t.fileState, markWrong, unknown)
				return fmt.Errorf("download %q: %w: they differ from those of an earlier download", t.Path, ErrCorrupt)
			}
			chunk.Hash, t.hashes[number] = hash, hash
			w.ledger.note(t.fileState, uint64(number), hash)
		}
		if !t.passed {
			check, err := w.wholeCheck(ctx, t.fileState)
			if err != nil {
				return err
			} else if joiner, ok := check.(Joiner); ok {
				t.sums[number] = joiner.SumOf(data)
			}
		}
		if err := w.writer.Write(ctx, chunk, data); err != nil {
			return err
		}
		w.finish(t.fileState, number)
	}
	return nil
}

func (d *Download) finish(f *fileState, number int) {
	d.counters.Bytes.Add(int64(f.chunk(number).Length))
	d.Pulse.beats.Add(1)
	d.mu.Lock()
	defer d.mu.Unlock()
	if f.done[number] = true; number != f.frontier {
		return
	}
	for f.frontier < len(f.done) && f.done[f.frontier] {
		f.frontier++
	}
	d.advanced.Broadcast()
}

// check follows a file's chunks to its end. It checks what is on the disk, and
// so covers what earlier runs wrote.
func (d *Download) check(ctx context.Context, f *fileState) error {
	if !f.passed && f.Size > 0 {
		if err := d.checkWhole(ctx, f); err != nil {
			return err
		}
		d.ledger.note(f, markChecked, sumOf(f.hashes))
	} else if err := d.awaitChunk(ctx, f, len(f.hashes)-1); err != nil {
		return err
	}
	d.counters.Files.Add(1)
	d.update(func() { f.checked = true })
	return nil
}

func (d *Download) checkWhole(ctx context.Context, f *fileState) error {
	if err := d.awaitChunk(ctx, f, 0); err != nil {
		return err
	}
	check, err := d.wholeCheck(ctx, f)
	if err != nil {
		return err
	} else if check == nil {
		return d.awaitChunk(ctx, f, len(f.hashes)-1)
	}
	buffer := buffers.Get().(*[manifest.ChunkSize]byte)
	defer buffers.Put(buffer)
	for number := range f.hashes {
		if err := d.awaitChunk(ctx, f, number); err != nil {
			return err
		}
		chunk := f.chunk(number)
		if sum := f.sums[number]; sum != nil {
			check.(Joiner).Join(sum, int64(chunk.Length))
			continue
		}
		if err := d.Sink.ReadBack(chunk, buffer[:chunk.Length]); err != nil {
			return err
		}
		_, _ = check.Write(buffer[:chunk.Length])
		d.Pulse.beats.Add(1)
	}
	if err = f.Verify(check); err != nil {
		d.ledger.note(f, markWrong, unknown)
	}
	return err
}

func (d *Download) awaitChunk(ctx context.Context, f *fileState, number int) error {
	return d.await(ctx, func() bool { return f.frontier > number })
}

func (d *Download) update(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
	d.advanced.Broadcast()
}

// await calls holds under the lock, until it is true.
func (d *Download) await(ctx context.Context, holds func() bool) error {
	defer context.AfterFunc(ctx, func() { d.update(func() {}) })()
	d.mu.Lock()
	defer d.mu.Unlock()
	for ctx.Err() == nil && !holds() {
		if d.failure != nil {
			return d.failure
		}
		d.advanced.Wait()
	}
	return ctx.Err()
}
