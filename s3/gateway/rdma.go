package gateway

import (
	"errors"
	"fmt"
	"strings"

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

// window returns nil and no error for a request that does not ask for RDMA.
func (c *call) window() (*rdma.Window, error) {
	if !rdma.HasToken(c.r) {
		for header := range c.r.Header {
			if strings.HasPrefix(header, "X-Amz-Rdma-") { // the empty body of such a PUT is not the object
				return nil, fmt.Errorf("%w: the request has %s, but no %s", rdma.ErrDeclined, header, rdma.HeaderToken)
			}
		}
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
