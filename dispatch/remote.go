package dispatch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
	"github.com/headrace/headrace/internal/memory"
)

const (
	// remoteLookahead reaches across several shards of a model, so that each
	// worker can have a file of its own.
	remoteLookahead = 1 << 16
	// regainPause keeps a source that takes connections and drops them from
	// being hammered.
	regainPause = 100 * time.Millisecond
	// receiptWait bounds what a pull that is done gives to the server's counters.
	receiptWait = 5 * time.Second
)

// A remoteOrigin is a server, through however many connections it takes.
type remoteOrigin struct {
	*pull
	engine *headrace.Engine
	source Source
	peer   *headrace.Peer
	// disconnected means that peer has been closed, and no other has taken its place.
	disconnected bool

	// A lost source is tried until giveUp, which only progress puts off.
	giveUp       time.Time
	doneWhenLost int64
}

func connect(ctx context.Context, p *pull, engine *headrace.Engine, source Source) (*remoteOrigin, error) {
	if engine == nil {
		return nil, fmt.Errorf("pull from %s: a source that is not local needs an engine", source.address)
	}
	peer, err := engine.Await(ctx, source.address, p.Wait)
	if _, unknown := errors.AsType[*net.DNSError](err); unknown && source.maybePath {
		return nil, fmt.Errorf("%q is neither a path here nor a host: %w", source.text, err)
	} else if err != nil {
		return nil, err
	}
	return &remoteOrigin{pull: p, engine: engine, source: source, peer: peer, doneWhenLost: -1}, nil
}

func (o *remoteOrigin) close() {
	o.disconnected = true
	_ = o.peer.Close()
}

func (o *remoteOrigin) regain(ctx context.Context, lost error) error {
	timedOut := errors.Is(lost, headrace.ErrTimeout)
	restarting := errors.Is(lost, headrace.ErrNoListener) && (o.Wait > 0 || !o.giveUp.IsZero())
	if !timedOut && !restarting && !errors.Is(lost, headrace.ErrPeerLost) && !errors.Is(lost, headrace.ErrExportClosed) {
		return lost
	}
	if done := o.advance(); done > o.doneWhenLost {
		patience := o.Timeout
		if timedOut { // that time is spent, but the name may lead to a new server by now
			patience /= 4
		}
		o.doneWhenLost, o.giveUp = done, time.Now().Add(max(o.Wait, patience))
		o.Logger.Warn("lost the source; trying it again", "source", o.source.address, "for", max(o.Wait, patience), "error", lost)
	}
	o.close()
	o.Progress.enter(PhaseConnecting)
	ctx, cancel := context.WithDeadline(ctx, o.giveUp)
	defer cancel()
	if sleep(ctx, regainPause) != nil {
		return lost
	}
	peer, err := o.engine.Await(ctx, o.source.address, time.Until(o.giveUp))
	switch {
	case err == nil:
		o.peer, o.disconnected = peer, false
	case errors.Is(err, headrace.ErrKeyMismatch):
		return err
	case o.dest == "":
		return fmt.Errorf("%w; it did not come back in time", lost)
	default:
		return fmt.Errorf("%w; it did not come back in time, and the same command resumes the pull", lost)
	}
	return nil
}

func (o *remoteOrigin) list(ctx context.Context, disputed []int64) (offer, error) {
	return o.request(ctx, o.expected(), disputed)
}

func (o *remoteOrigin) request(ctx context.Context, expect string, disputed []int64) (*remoteOffer, error) {
	stream, err := o.converse(ctx, streamName)
	if err != nil {
		return nil, err
	}
	r := &remoteOffer{remoteOrigin: o, stream: stream, manifest: manifest.NewReader(stream)}
	err = stream.await(ctx, func() error {
		request := manifest.Request{
			Subdir: o.source.subdir, Include: o.Filter.Include, Exclude: o.Filter.Exclude,
			Expect: expect, Timeout: o.Timeout, Disputed: disputed,
		}
		if err := request.Write(stream); err != nil {
			return err
		}
		if r.listing, r.token, err = r.manifest.Listing(); err != nil {
			return err
		}
		r.files, err = o.peer.Attach(ctx, r.token)
		return err
	})
	if err != nil {
		_ = stream.Close()
		return nil, err
	}
	return r, nil
}

// A remoteOffer is one manifest, and the export of its files.
type remoteOffer struct {
	*remoteOrigin
	stream   *conversation
	token    string
	manifest *manifest.Reader
	listing  *manifest.Listing
	files    *headrace.Remote

	buffers struct {
		sync.Mutex
		regions []*headrace.Region
		used    int64 // in all
	}
}

func (r *remoteOffer) Hashes(ctx context.Context) (hashes []manifest.Hash, err error) {
	err = r.stream.await(ctx, func() error {
		hashes, err = r.manifest.Hashes()
		return err
	})
	return hashes, err
}

func (r *remoteOffer) Listing() *manifest.Listing { return r.listing }
func (r *remoteOffer) Version() string            { return r.manifest.Version() }
func (r *remoteOffer) lookahead() int             { return remoteLookahead }

func (r *remoteOffer) sendReceipt() { _, _ = io.WriteString(r.stream, manifest.Receipt) }

// acknowledge waits for the server to end the stream, or the end of the connection
// could cut the receipt off.
func (r *remoteOffer) acknowledge() {
	defer time.AfterFunc(min(r.Timeout, receiptWait), func() { _ = r.stream.Close() }).Stop()
	r.sendReceipt()
	_, _ = io.Copy(io.Discard, r.stream)
}

func (r *remoteOffer) Close() {
	_ = r.files.Close()
	_ = r.stream.Close()
	for _, region := range r.buffers.regions {
		_ = region.Close()
	}
}

// NewFetcher has fetchers share regions, each of one huge page.
func (r *remoteOffer) NewFetcher() (pipeline.Fetcher, error) { return r.newFetcher() }

func (r *remoteOffer) newFetcher() (*remoteFetcher, error) {
	b := &r.buffers
	b.Lock()
	defer b.Unlock()
	start := b.used % memory.HugePage
	if start == 0 {
		region, err := r.engine.Alloc(memory.HugePage)
		if err != nil {
			return nil, err
		}
		b.regions = append(b.regions, region)
	}
	b.used += pipeline.BatchBytes
	return &remoteFetcher{offer: r, buffer: b.regions[len(b.regions)-1], start: start}, nil
}

type remoteFetcher struct {
	offer  *remoteOffer
	buffer *headrace.Region
	start  int64 // of its part
	spans  []headrace.Span
}

func (f *remoteFetcher) Fetch(ctx context.Context, chunks []pipeline.Chunk) ([]byte, error) {
	f.spans = f.spans[:0]
	used := f.start
	for _, chunk := range chunks {
		offset := f.offer.listing.Entries[chunk.Entry].Offset + chunk.Offset
		f.spans = append(f.spans, headrace.Span{Local: used, Remote: offset, Length: int64(chunk.Length)})
		used += int64(chunk.Length)
	}
	return f.read(ctx, f.offer.files, f.spans, used-f.start)
}

// read returns the first size bytes of the fetcher's part, which the caller must verify.
func (f *remoteFetcher) read(ctx context.Context, from *headrace.Remote, spans []headrace.Span, size int64) ([]byte, error) {
	result, err := from.Read(ctx, f.buffer, spans, headrace.CallerChecks())
	if err != nil {
		return nil, err
	}
	f.offer.paths.add(result.Transport.String(), result.Encrypted)
	return f.buffer.Bytes()[f.start:][:size], nil
}

func (f *remoteFetcher) Close() {}
