package gateway

import (
	"errors"
	"fmt"

	"github.com/headrace/headrace/s3/gateway/internal/store"
	"github.com/headrace/headrace/s3/rdma"
)

var errEncrypted = fmt.Errorf("%w: the gateway always encrypts, and RDMA is not encrypted", rdma.ErrDeclined)

// RDMAPorts describes the ports that serve tokens now, or says why there are none.
func (g *Gateway) RDMAPorts() ([]string, error) {
	if g.rdma == nil {
		return nil, errEncrypted
	}
	return g.rdma.Addresses()
}

// control makes or ends an RDMA session, which only the access key that signed can use.
func (c *call) control() error {
	if c.rdma == nil {
		return errEncrypted
	}
	c.extendWrite()
	c.rdma.ServeControl(c.w, c.r, c.accessKey)
	return nil
}

// window returns nil and no error for a request without a token.
func (c *call) window() (*rdma.Window, error) {
	if !rdma.HasToken(c.r) {
		return nil, nil
	} else if c.rdma == nil {
		return nil, errEncrypted
	}
	return c.rdma.Window(c.r, c.accessKey)
}

// sendByRDMA returns false and no error if the bytes are to go in the body.
func (c *call) sendByRDMA(object *store.Object, s span) (sent bool, err error) {
	window, err := c.window()
	if window != nil {
		if _, err = window.Send(c.r.Context(), object.File, s.start, s.length); err == nil {
			return true, object.Unchanged()
		}
	}
	if errors.Is(err, rdma.ErrDeclined) {
		rdma.Decline(c.w.Header())
		return false, nil
	}
	return false, err
}
