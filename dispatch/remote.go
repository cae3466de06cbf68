package dispatch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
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

	patience
}

func connect(ctx context.Context, p *pull, engine *headrace.Engine, source Source, wait time.Duration) (*remoteOrigin, error) {
	if engine == nil {
		return nil, fmt.Errorf("pull from %s: a source that is not local needs an engine", source.address)
	}
	peer, err := engine.Await(ctx, source.address, wait)
	if _, unknown := errors.AsType[*net.DNSError](err); unknown && source.maybePath {
		return nil, fmt.Errorf("%q is neither a path here nor a host: %w", source.text, err)
	} else if err != nil {
		return nil, err
	}
	return &remoteOrigin{pull: p, engine: engine, source: source, peer: peer}, nil
}

func (o *remoteOrigin) close() {
	o.disconnected = true
	_ = o.peer.Close()
}

// patience is how long lost sources are tried.
type patience struct {
	// giveUp is zero before the first loss, and only progress puts it off.
	giveUp       time.Time
	doneWhenLost int64
}

// outlasts reports whether lost is the loss of a source, which may come back.
func (w *patience) outlasts(p *pull, source string, lost error) bool {
	timedOut := errors.Is(lost, headrace.ErrTimeout)
	restarting := errors.Is(lost, headrace.ErrNoListener) && (p.Wait > 0 || !w.giveUp.IsZero())
	if !timedOut && !restarting && !errors.Is(lost, headrace.ErrPeerLost) && !errors.Is(lost, headrace.ErrExportClosed) {
		return false
	}
	if done := p.advance(); done > w.doneWhenLost || w.giveUp.IsZero() {
		wait := p.Timeout
		if timedOut { // that time is spent, but the name may lead to a new server by now
			wait /= 4
		}
		w.doneWhenLost, w.giveUp = done, time.Now().Add(max(p.Wait, wait))
		p.Logger.Warn("lost the source; trying it again", "source", source, "for", max(p.Wait, wait), "error", lost)
	}
	return true
}

func (o *remoteOrigin) regain(ctx context.Context, lost error) error {
	if !o.outlasts(o.pull, o.source.address, lost) {
		return lost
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
	r := &remoteOffer{remoteOrigin: o, stream: stream, manifest: manifest.NewReader(stream), via: o.peer, buffers: bufferPool{engine: o.engine, paths: &o.paths}}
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
	via      *headrace.Peer
	buffers  bufferPool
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

func (r *remoteOffer) tracker() *remoteOffer       { return r }
func (r *remoteOffer) supplies() []pipeline.Supply { return r.supplyFrom(r, r.source) }

func (r *remoteOffer) sendReceipt() { _, _ = io.WriteString(r.stream, manifest.Receipt) }

func (r *remoteOffer) acknowledge() { r.acknowledgeWithin(receiptWait) }

// acknowledgeWithin waits for the server to end the stream, or the end of the connection
// could cut the receipt off.
func (r *remoteOffer) acknowledgeWithin(wait time.Duration) {
	defer time.AfterFunc(min(r.Timeout, wait), func() { _ = r.stream.Close() }).Stop()
	r.sendReceipt()
	_, _ = io.Copy(io.Discard, r.stream)
}

func (r *remoteOffer) Close() {
	_ = r.files.Close()
	_ = r.stream.Close()
	r.buffers.close()
}

func (r *remoteOffer) NewFetcher() (pipeline.Fetcher, error) {
	b, err := r.buffers.take()
	return &remoteFetcher{buffer: b, offer: r}, err
}

type remoteFetcher struct {
	*buffer
	offer *remoteOffer
	spans []headrace.Span
}

func (f *remoteFetcher) Fetch(ctx context.Context, chunks []pipeline.Chunk) ([]byte, error) {
	f.spans = f.spans[:0]
	for _, chunk := range chunks {
		f.spans = append(f.spans, headrace.Span{Remote: f.offer.listing.Entries[chunk.Entry].Offset + chunk.Offset, Length: int64(chunk.Length)})
	}
	return f.Read(ctx, f.offer.files, f.spans)
}
