package gateway

import (
	"cmp"
	"encoding/xml"
	"net/http"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/gateway/internal/store"
	"github.com/headrace/headrace/s3/internal/checksum"
)

const maxDeletes = 1000

func (c *call) deleteObject() error {
	condition, err := c.writeCondition()
	if err = cmp.Or(err, checkVersion(c.query["versionId"]...)); err != nil {
		return err
	}
	if err := cmp.Or(c.bucket.Delete(c.key, condition), c.bucket.SyncDeletes()); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

type deletion struct {
	Key       string
	VersionID string `xml:"VersionId"`
	ETag      *string
	Others    []element `xml:",any"`
}

type deletionResult struct {
	Key           name
	VersionID     string `xml:"VersionId,omitempty"`
	Code, Message string `xml:",omitempty"`
}

func (c *call) deleteObjects() error {
	d, err := newDigests(c.r.Header)
	if err != nil {
		return err
	} else if d.claimedMD5 == nil && d.claimed.Algorithm == checksum.None {
		return fault.InvalidRequest.Errorf("Missing required header for this request: Content-MD5 or x-amz-checksum-*.")
	}
	document, err := c.readDocument(d)
	if err != nil {
		return err
	}
	var request struct {
		XMLName xml.Name `xml:"Delete"`
		Quiet   bool
		Objects []deletion `xml:"Object"`
	}
	if err := parseDocument(document, &request); err != nil {
		return err
	} else if len(request.Objects) == 0 || len(request.Objects) > maxDeletes {
		return fault.MalformedXML.Errorf("One request deletes from 1 to %d objects.", maxDeletes)
	}
	var result struct{ Deleted, Error []deletionResult }
	for _, object := range request.Objects {
		outcome := deletionResult{Key: name(object.Key), VersionID: object.VersionID}
		if err := c.delete(object); err != nil {
			answer := asFault(err)
			outcome.Code, outcome.Message = answer.Code.Name, answer.Message
			result.Error = append(result.Error, outcome)
		} else if !request.Quiet {
			result.Deleted = append(result.Deleted, outcome)
		}
	}
	if err := c.bucket.SyncDeletes(); err != nil {
		return err
	}
	return c.result("DeleteResult", result)
}

func (c *call) delete(object deletion) error {
	if object.Key == "" {
		return fault.InvalidArgument.Errorf("An object needs a key.")
	} else if len(object.Others) > 0 {
		return fault.NotImplemented.Errorf("The gateway does not implement the condition %s.", object.Others[0].XMLName.Local)
	} else if err := checkVersion(cmp.Or(object.VersionID, "null")); err != nil {
		return err
	}
	var condition store.Condition
	if object.ETag != nil {
		if *object.ETag == "" {
			return errEmptyCondition
		}
		condition = ifMatch(*object.ETag)
	}
	return c.bucket.Delete(object.Key, condition)
}
