package dispatch

import (
	"context"
	"errors"
	"fmt"

	"github.com/headrace/headrace"
)

// A remoteLibrary is whatever answers at an address: a server or a publisher.
type remoteLibrary struct {
	*remoteOrigin
	files servedFiles
	live  subscription
	// isLive is true if the checkpoint's version is a publisher's.
	isLive bool
}

// persistAnew gives each call of the checkpoint the whole patience for a lost source.
func (o *remoteOrigin) persistAnew(ctx context.Context, attempt func(disputed []int64) error) error {
	o.patience = patience{}
	return o.persist(ctx, o, func(disputed []int64) error {
		if o.disconnected {
			return fmt.Errorf("%s from %s: %w", o.verb, o.source.address, headrace.ErrPeerLost)
		}
		return attempt(disputed)
	})
}

func (r *remoteLibrary) open(ctx context.Context, want Want) (found *contents, _ error) {
	r.live.release()
	err := r.persistAnew(ctx, func(disputed []int64) (err error) {
		if !r.isLive || r.live.heldVia != r.peer {
			if found, err = r.files.open(ctx, want, disputed); !errors.Is(err, ErrLive) {
				r.isLive = r.isLive && err != nil
				return err
			}
		}
		if found, err = r.live.open(ctx, want); err == nil {
			r.isLive = true
		}
		return err
	})
	return found, err
}

func (r *remoteLibrary) read(ctx context.Context, version Version, l *load) error {
	if r.isLive { // a publisher that comes back has other versions, so it is not waited for
		return r.live.read(ctx, version, l)
	}
	return r.files.read(ctx, version, l)
}

func (r *remoteLibrary) release() { r.live.release() }

func (r *remoteLibrary) close() {
	r.live.release()
	r.live.keepRanks(nil)
	r.files.finish()
	r.remoteOrigin.close()
}
